"""The choice of a device and a back end, with stand-ins for GPUs, and `rankpool check`."""

import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from lightning.fabric.accelerators import MPSAccelerator

from rankpool import devices, diagnosis
from rankpool.cli import main
from rankpool.ops import default_backend, fused
from rankpool.runs.trainer import create_trainer
from tests.helpers import QUICK, fit, refusal, resolved
from tests.tasks.graph_stand_in import imitate_graphs

OLD_DRIVER = RuntimeError("The NVIDIA driver on your system is too old (found 11040). Update it.")


@pytest.fixture
def gpu(monkeypatch):
    """Makes torch report one GPU."""

    def pretend(capability=(9, 0), built=("sm_80", "sm_90"), error=None):
        answers = {"device_count": 1, "get_device_capability": capability, "get_arch_list": built}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=answer))
        monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=error))

    for when in ("before", "after"):
        devices.cuda_fault.cache_clear()
        fused._triton_fault.cache_clear()
        if when == "before":
            yield pretend


@pytest.mark.parametrize(
    ("capability", "built", "best"),
    [
        ((8, 6), ["sm_80", "sm_90"], "cuda"),
        ((6, 1), ["sm_75", "sm_120", "compute_120"], "cpu"),
        ((12, 0), ["sm_80", "sm_90"], "cpu"),
        ((12, 1), ["sm_90a", "compute_90"], "cuda"),
        ((10, 3), ["sm_100", "sm_120"], "cuda"),
        ((9, 4), ["gfx942"], "cuda"),
    ],
)
def test_a_gpu_is_chosen_if_torch_has_kernels_for_it(gpu, capability, built, best):
    gpu(capability, built)
    assert devices.best_device() == best


def test_an_old_driver_is_named(gpu, tmp_path, capsys):
    gpu(error=OLD_DRIVER)
    assert fit(tmp_path, *QUICK, "--trainer.accelerator=auto")["hardware"]["device"] == "cpu"
    assert "on cpu (the GPU is unusable: The NVIDIA driver" in capsys.readouterr().out
    assert "too old" in refusal(capsys, "fit", "--trainer.accelerator=gpu")


def test_auto_passes_over_mps(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", lambda: True)
    assert create_trainer(resolved().trainer).strategy.root_device.type != "mps"


@pytest.mark.parametrize(
    ("capability", "error", "words"),
    [
        ((7, 5), None, "compute capability 7.5"),
        ((9, 0), subprocess.CalledProcessError(1, "gcc"), "Python.h"),
        ((9, 0), RuntimeError("Failed to find C compiler."), "C compiler"),
        ((8, 0), None, None),
    ],
)
def test_the_definition_stands_in_for_triton_and_says_so_once(
    gpu, capability, error, words, monkeypatch, recwarn
):
    gpu(capability)
    driver = SimpleNamespace(get_current_target=mock.Mock(side_effect=error))
    monkeypatch.setattr(
        pytest.importorskip("triton.runtime"), "driver", SimpleNamespace(active=driver)
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert {default_backend("cuda:0") for _ in range(3)} == {"reference" if words else "triton"}
    assert [words in str(warning.message) for warning in recwarn] == [True] * bool(words)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(diagnosis, "WINDOWS", {"2x2": (2, 2, 0)})
    monkeypatch.setattr(diagnosis, "TIMED", ["2x2"])


def test_check_covers_kernels_replay_and_speed(brief, monkeypatch, capsys):
    imitate_graphs(monkeypatch)
    main(["check", "--device=cpu"])
    report = capsys.readouterr().out
    assert "back end  numba" in report
    assert report.count("5 of 8 steps replayed") == report.count("max pooling's speed") == 2


def test_check_fails_on_a_wrong_kernel(brief, monkeypatch, capsys):
    def wrong(self, *arguments):
        grad_x, grad_weights = real(self, *arguments)
        return grad_x, 1.001 * grad_weights

    real = fused.Fused.backward
    monkeypatch.setattr(fused.Fused, "backward", wrong)
    assert "1 check(s) failed" in refusal(capsys, "check", "--device=cpu")


@pytest.mark.gpu
def test_check_passes_on_a_gpu():
    main(["check", "--device=cuda"])
