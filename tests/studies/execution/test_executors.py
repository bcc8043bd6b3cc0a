import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import pytest
from filelock import FileLock

from rankpool.cli import main
from rankpool.errors import InputError
from rankpool.studies.execution import executors
from tests.helpers import QUICK, assert_same_run, read_result, read_rows, refusal
from tests.studies.helpers import study

pytestmark = pytest.mark.usefixtures("no_figures")
FLAGS = ["--pools=awp", "--seeds=1", "--trainer.logger=false", *QUICK]

# Stalls a worker's run for good once it has a checkpoint to resume from.
STALL = """
import os, pathlib, time
from rankpool.runs.recorder import RunRecorder

start = RunRecorder.on_train_epoch_start

def stall(self, trainer, module):
    start(self, trainer, module)
    if trainer.current_epoch == 3:
        trainer.strategy.checkpoint_io.wait()
        pathlib.Path(os.environ["STALLED"]).touch()
        time.sleep(600)

if "STALLED" in os.environ:
    RunRecorder.on_train_epoch_start = stall
"""


def test_workers_die_with_a_killed_study_which_then_resumes_exactly(tmp_path):
    out, stalled, plugin = tmp_path / "out", tmp_path / "stalled", tmp_path / "stall_a_run.py"
    plugin.write_text(STALL)
    command = [sys.executable, "-m", "rankpool", "study", f"--out={out}", "--threads=1", *FLAGS]
    environment = os.environ | {"STALLED": str(stalled)}
    with subprocess.Popen([*command, "--plugins", plugin], env=environment) as parent:
        deadline = time.monotonic() + 240
        while not stalled.exists() and parent.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        parent.kill()
    assert stalled.exists()
    run = out / "runs/awp/seed0"
    FileLock(run / ".lock").acquire(timeout=20).lock.release()  # the worker held it

    main(["report", str(out)])
    assert read_rows(out / "runs.csv")[0]["status"] == "unfinished"
    main(["study", f"--out={out}", "--workers=0", *FLAGS])
    study(tmp_path / "whole", "--pools=awp", "--seeds=1")
    assert_same_run(run, tmp_path / "whole/runs/awp/seed0")
    assert read_result(run)["hardware"]["threads"] == 1


def test_a_worker_keeps_its_gpu_and_process_until_it_dies_and_is_replaced():
    with closing(executors.Workers(["7"], threads=1)) as workers:
        pid = workers.call(os.getpid)
        with pytest.raises(FileNotFoundError):
            workers.call(os.stat, "/no/such/file")
        assert workers.call(os.getpid) == pid != os.getpid()
        with pytest.raises(RuntimeError, match="SIGKILL"):
            workers.call(os.kill, pid, signal.SIGKILL)
        assert workers.call(os.getenv, "CUDA_VISIBLE_DEVICES") == "7"
        pid = workers.call(os.getpid)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_run_goes_to_the_least_busy_gpu(monkeypatch):
    def pool(workers, gpu):
        return SimpleNamespace(submit=lambda *_: Future())

    monkeypatch.setattr(executors.Workers, "_start", pool)
    workers = executors.Workers(["0", "0", "1", "1"], threads=1)
    for _ in range(2):
        workers.submit(print)
    assert list(workers.latest) == [0, 2]


def test_submitits_local_executor_does_the_runs(tmp_path):
    pytest.importorskip("submitit")
    main(["study", f"--out={tmp_path}", "--cluster=local", "--slurm=partition=gpu", *FLAGS])
    assert read_rows(tmp_path / "runs.csv")[0]["status"] == "finished"
    assert list(tmp_path.glob("jobs/*_result.pkl"))


@pytest.mark.filterwarnings("ignore:The `srun` command is available")
def test_slurm_options_reach_the_batch_script(tmp_path, monkeypatch, capsys):
    pytest.importorskip("submitit")
    for name in ("srun", "sbatch"):  # stand-ins that keep the script and refuse the job
        (tmp_path / name).write_text(f'#!/bin/sh\ncp "$1" {tmp_path}/script\nexit 1\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    options = ["--slurm=partition=a100", "--slurm=time=12:00:00", "--slurm=mem_gb=8"]
    message = refusal(capsys, "study", f"--out={tmp_path / 'out'}", *options, *FLAGS)
    assert "The cluster refused a job" in message
    script = (tmp_path / "script").read_text()
    for line in ("partition=a100", "time=12:00:00", "mem=8GB", "gpus-per-node=1"):
        assert f"#SBATCH --{line}\n" in script


def test_an_unknown_slurm_option_is_refused(tmp_path):
    pytest.importorskip("submitit")
    with pytest.raises(InputError, match="partitio"):
        executors.Cluster("local", tmp_path, 1, {"partitio": "gpu"})
