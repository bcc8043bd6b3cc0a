"""Replay against the ordinary path: with real graphs on a GPU, and with a stand-in anywhere."""

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn

from rankpool.cli import main
from rankpool.tasks.replay import Replay, obstacle
from tests.helpers import QUICK, assert_same_run, fit, read_rows, weights
from tests.miniatures import OMNIGLOT_FLAGS
from tests.probes import CODE, STOP, Crash

WHOLE_EPOCHS = "--trainer.limit_train_batches=null"  # they end with a short batch
SETTINGS = {
    "switch, rates and short batch": [
        WHOLE_EPOCHS,
        "--lr_scheduler=StepLR",
        "--lr_scheduler.step_size=1",
    ],
    "accumulation and clipping": [
        "--trainer.accumulate_grad_batches=2",
        "--trainer.gradient_clip_val=0.1",
    ],
    "dropout": ["--model.network_options.hidden=[16]", "--model.network_options.dropout=0.5"],
    "shared logits": ["--model.pool_options.sharing=network"],
    "frozen logits": ["--model.pool_options.frozen=true"],
}


def imitate_graphs(monkeypatch):
    """Stand in for CUDA graphs with what makes them hazardous.

    Warm-up passes run first, the phase is fixed at capture, and inputs, output and gradients
    live in buffers that every replay overwrites.
    """
    captures = []

    def make_graphed_callables(function, samples, allow_unused_input):
        layers = [m for m in tasks[-1].modules() if hasattr(m, "pretraining")]
        phases = [layer.pretraining for layer in layers]
        leaves = [sample for sample in samples if sample.requires_grad]
        output = function(*samples).detach()
        gradients = {leaf: torch.empty_like(leaf) for leaf in leaves}
        captures.append(phases)

        class Graphed(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *inputs):
                assert phases == [layer.pretraining for layer in layers]
                for sample, given in zip(samples, inputs, strict=True):
                    if sample.data_ptr() != given.data_ptr():
                        assert sample.shape == given.shape
                        sample.copy_(given)
                for gradient in gradients.values():
                    gradient.fill_(torch.nan)  # the two passes share their memory
                with torch.enable_grad():
                    ctx.result = function(*samples)
                return output.copy_(ctx.result).detach()

            @staticmethod
            def backward(ctx, upstream):
                found = torch.autograd.grad(ctx.result, leaves, upstream)
                for leaf, gradient in zip(leaves, found, strict=True):
                    gradients[leaf].copy_(gradient)
                return tuple(gradients[s].detach() if s.requires_grad else None for s in samples)

        return Graphed.apply

    def refresh(replay, task):
        tasks.append(task)
        real_refresh(replay, task)

    tasks, real_refresh = [], Replay.refresh
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_graphed_callables)
    monkeypatch.setattr(Replay, "devices", ("cpu",))
    monkeypatch.setattr(Replay, "refresh", refresh)
    return captures


@pytest.mark.parametrize("name", SETTINGS)
def test_replay_logic_gives_the_ordinary_weights(name, tmp_path, monkeypatch):
    fit(tmp_path / "ordinary", *QUICK, *SETTINGS[name])
    captures = imitate_graphs(monkeypatch)
    fit(tmp_path / "replayed", *QUICK, *SETTINGS[name])
    assert captures == [[True, True], [False, False]]
    torch.testing.assert_close(weights(tmp_path / "replayed"), weights(tmp_path / "ordinary"))
    ours, theirs = (read_rows(tmp_path / run / "metrics.csv") for run in ("replayed", "ordinary"))
    assert ours == theirs


def test_failed_capture_says_so_once_and_changes_nothing(tmp_path, monkeypatch, capsys):
    def fail_after_a_pass(function, samples, allow_unused_input):
        function(*samples)
        raise RuntimeError("called a synchronizing CUDA operation\nand more")

    fit(tmp_path / "ordinary", *QUICK, *SETTINGS["dropout"])
    imitate_graphs(monkeypatch)
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", fail_after_a_pass)
    fit(tmp_path / "failed", *QUICK, *SETTINGS["dropout"])
    line = "replay is off, because capture failed: called a synchronizing CUDA operation.\n"
    assert capsys.readouterr().out.count(line) == 1
    assert_same_run(tmp_path / "failed", tmp_path / "ordinary")


def test_obstacles_are_named():
    class Mine(nn.Module):
        pass

    trainer, hooked = Trainer(accelerator="cpu", barebones=True), nn.Sequential(nn.ReLU())
    assert obstacle(trainer, hooked) is None
    assert obstacle(trainer, nn.Sequential(Mine())) == "Mine is not marked capturable"
    Mine.capturable = True
    assert obstacle(trainer, nn.Sequential(Mine())) is None
    hooked[0].register_forward_hook(print)
    assert obstacle(trainer, hooked) == "0 has hooks"


ON_GPU = ["--trainer.accelerator=gpu", "--trainer.deterministic=true"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", [*SETTINGS, "few-shot"])
def test_cuda_graphs_give_the_ordinary_weights(name, precision, data_root, tmp_path, capsys):
    few_shot = ["--config=omniglot", f"--data.root={data_root}", *OMNIGLOT_FLAGS]
    flags = [*QUICK, *SETTINGS[name]] if name in SETTINGS else [*few_shot, "--trainer.max_epochs=2"]
    for graph in ("true", "false"):
        choices = [f"--trainer.precision={precision}", f"--model.cuda_graph={graph}"]
        fit(tmp_path / graph, *flags, *ON_GPU, *choices)
    assert "replay is off" not in capsys.readouterr().out
    torch.testing.assert_close(weights(tmp_path / "true"), weights(tmp_path / "false"))


@pytest.mark.gpu
def test_replayed_run_resumes(tmp_path, monkeypatch):
    flags = [*QUICK, *ON_GPU, *SETTINGS["dropout"], STOP]
    fit(tmp_path / "unbroken", *flags)
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "2 crash")
        with pytest.raises(Crash):
            fit(tmp_path / "run", *flags)
    main(["fit", *CODE, f"--resume={tmp_path / 'run'}"])
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"))
