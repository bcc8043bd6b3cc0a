from types import SimpleNamespace

import pytest

from rankpool.studies.execution import machine
from rankpool.studies.execution.machine import Machine

GIB = 2**30


def test_cores_get_a_run_each_and_spare_ones_become_threads():
    large = Machine(cores=16, memory=64 * GIB)
    assert (large.threads(runs=30), large.threads(runs=3)) == (1, 5)
    assert large.places(threads=1) == [None] * 16
    assert large.places(threads=5) == [None] * 3


def test_memory_limits_the_workers():
    assert len(Machine(cores=16, memory=8 * GIB).places(threads=1)) == 4
    assert len(Machine(cores=16, memory=GIB).places(threads=1)) == 1
    assert Machine(16, 4 * GIB, ("0", "1", "2", "3")).places(threads=1) == ["0", "1"]


@pytest.mark.parametrize(
    ("groups", "files", "job", "expected"),
    [
        (None, {}, {}, 64),
        ("0::/", {"memory.max": 4 * GIB}, {}, 4),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 6 * GIB}, {}, 6),
        ("5:cpu:/x\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 8 * GIB}, {}, 8),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 2 * GIB}, {}, 2),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, {}, 64),
        ("0::/", {}, {"MEM_PER_NODE": 10240}, 10),
        ("0::/", {}, {"MEM_PER_NODE": 0}, 64),
        ("0::/", {}, {"MEM_PER_CPU": 1024, "CPUS_ON_NODE": 3}, 3),
    ],
)
def test_memory_is_the_tightest_limit(groups, files, job, expected, tmp_path, monkeypatch):
    for name, content in (files | ({"own": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.delattr("os.sysconf")
    assert Machine.here().memory == expected * GIB


def test_every_gpu_is_used_before_one_is_shared():
    assert Machine(32, 256 * GIB, ("2", "5")).places(threads=1) == ["2", "5"] * 4
    assert Machine(2, 256 * GIB, ("0", "1", "2")).places(threads=1) == ["0", "1", "2"]
    assert Machine(32, 256 * GIB, ("0", "1")).places(threads=1, workers=3) == ["0", "1", "0"]


def test_gpus_keep_the_names_that_the_user_made_visible(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("rankpool.devices.cuda_fault", lambda: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-a1")
    assert Machine.here().gpus == ("3", "GPU-a1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert Machine.here().gpus == ("0", "1")
