import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rankpool.run_folder import RunFolder
from rankpool.runs.evaluate import Evaluation
from tests.helpers import (
    QUICK,
    assert_same_run,
    assert_same_weights,
    read_result,
    read_rows,
    run_python,
    wandb_records,
)
from tests.probes import CODE, STOP, WATCH

pytestmark = pytest.mark.xdist_group("ddp")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, data_root):
    out = tmp_path_factory.mktemp("ddp")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = [f"--master-port={free_port()}", "-m", "tests.runs.ddp_scenarios", out, data_root]
    done = run_python(*launcher, *script)
    assert done.returncode == 0, done.stderr
    return out


def assert_ranks_agree(folder, buffers_too=False):
    first, second = (torch.load(folder / f"rank{rank}.pt") for rank in (0, 1))
    for ours, theirs in zip(first["images"], second["images"], strict=True):
        assert not torch.equal(ours, theirs)
    for ours, theirs in zip(first["weights"], second["weights"], strict=True):
        names = [name for name in ours if buffers_too or "running" not in name]
        assert_same_weights([ours[name] for name in names], [theirs[name] for name in names])
    start, end = (first["weights"][step]["network.pool1.logits"] for step in (0, -1))
    assert not torch.equal(start, end)


@pytest.mark.parametrize("name", ["digits", "omniglot", "synced"])
def test_ranks_see_different_data_and_hold_identical_weights(runs, name):
    assert_ranks_agree(runs / name, buffers_too=name == "synced")


@pytest.mark.parametrize(("name", "count"), [("digits", 359), ("omniglot", 11)])
def test_every_evaluation_sample_counts_once(runs, name, count):
    shared = read_result(runs / name / "run")["test"]
    alone = Evaluation(
        RunFolder(runs / name / "run"),
        "test",
        None,
        {"trainer.accelerator": "cpu", "plugins": ["tests.probes"]},
    ).scores
    assert shared["count"] == count
    for key, value in shared.items():
        assert alone[key] == (value if isinstance(value, list) else pytest.approx(value, rel=1e-5))


@pytest.mark.parametrize("epoch", [1, 2, 3])
def test_two_processes_resume_exactly(runs, epoch):
    assert_same_run(runs / f"stopped{epoch}/run", runs / "digits/run")


def test_processes_that_lightning_starts_share_one_run_across_a_stop(tmp_path):
    env = os.environ | {"WATCH_FOLDER": str(tmp_path), "PYTHONPATH": str(Path.cwd())}
    command = ["-m", "rankpool", "fit"]
    flags = [*QUICK, "--trainer.devices=2", WATCH, STOP]
    stopped = run_python(*command, *flags, cwd=tmp_path, env=env | {"STOP_AT": "2 SIGTERM"})
    assert (stopped.returncode, stopped.stderr.count("--resume")) == (143, 1), stopped.stderr
    (folder,) = tmp_path.glob("runs/digits/*")
    done = run_python(*command, *CODE, f"--resume={folder}", cwd=tmp_path, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("test accuracy") == 1
    assert_ranks_agree(tmp_path)
    assert [row["epoch"] for row in read_rows(folder / "metrics.csv")] == ["0", "1", "2", "3"]
    starts = [r["run"] for part in wandb_records(folder) for r in part if r["type"] == "run"]
    assert len({start["run_id"] for start in starts}) == 1


def test_two_slurm_nodes_share_one_run(tmp_path):
    """Each process gets the variables that srun would set on its node."""
    cluster = os.environ | {
        **{"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NNODES": "2"},
        **{"SLURM_JOB_NAME": "test", "SLURM_LOCALID": "0", "WATCH_FOLDER": str(tmp_path)},
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())},
    }
    flags = [*QUICK, WATCH, "--trainer.num_nodes=2", "--trainer.logger=false"]
    command = [sys.executable, "-m", "rankpool", "fit", *flags, f"--run_dir={tmp_path / 'run'}"]
    nodes = [
        subprocess.Popen(command, env=cluster | {"SLURM_PROCID": node, "SLURM_NODEID": node})
        for node in "01"
    ]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert_ranks_agree(tmp_path)
    assert read_result(tmp_path / "run")["test"]["count"] == 359


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_ddp_on_a_gpu(backend, tmp_path):
    """NCCL on every card, or two gloo ranks that share the first."""
    strategy = [
        "--trainer.strategy=DDPStrategy",
        f"--trainer.strategy.process_group_backend={backend}",
        "--trainer.devices=-1",
    ]
    if backend == "gloo":
        strategy = ["--trainer.strategy=tests.probes.SharedCard", "--trainer.devices=auto"]
    flags = [*QUICK, "--trainer.accelerator=gpu", "--trainer.sync_batchnorm=true", *strategy]
    done = run_python("-m", "rankpool", "fit", *flags, f"--run_dir={tmp_path}")
    assert done.returncode == 0, done.stderr
    result = read_result(tmp_path)
    assert (result["test"]["count"], result["backend"]) == (359, "triton")
    assert result["hardware"]["devices"] == (2 if backend == "gloo" else torch.cuda.device_count())
