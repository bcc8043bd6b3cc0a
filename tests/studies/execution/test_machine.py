from rankpool.studies.execution.machine import Machine

GIB = 2**30


def test_cores_get_a_run_each_and_spare_ones_become_threads():
    machine = Machine(cores=16, memory=64 * GIB)
    assert (machine.threads(runs=30), machine.threads(runs=3)) == (1, 5)
    assert machine.places(threads=1) == [None] * 16
    assert machine.places(threads=5) == [None] * 3


def test_memory_limits_the_workers():
    assert len(Machine(cores=16, memory=8 * GIB).places(threads=1)) == 4
    assert len(Machine(cores=16, memory=GIB).places(threads=1)) == 1


def test_every_gpu_is_used_before_one_is_shared():
    assert Machine(32, 256 * GIB, ("2", "5")).places(threads=1) == ["2", "5"] * 4
    assert Machine(2, 256 * GIB, ("0", "1", "2")).places(threads=1) == ["0", "1", "2"]
    assert Machine(32, 256 * GIB, ("0", "1")).places(threads=1, workers=3) == ["0", "1", "0"]


def test_gpus_keep_the_names_that_the_user_made_visible(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-a1")
    assert Machine.here().gpus == ("3", "GPU-a1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert Machine.here().gpus == ("0", "1")
