import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
from filelock import FileLock

from rankpool.cli import main
from rankpool.errors import InputError
from rankpool.plugins import load_plugins
from rankpool.studies.execution import cluster, executors
from rankpool.studies.execution.launch import launched
from rankpool.studies.execution.progress import StudyProgress
from tests.helpers import QUICK, assert_same_run, read_result, read_rows, refusal
from tests.studies.helpers import study

pytestmark = pytest.mark.usefixtures("no_figures")
FLAGS = ["--pools=awp", "--seeds=1", "--trainer.logger=false", *QUICK]
ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}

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
    environment = os.environ | ALLOCATION | {"STALLED": str(stalled)}  # workers ignore Slurm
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
        workers.call(exec, "import os, time; os.kept = b'x' * 400_000_000; time.sleep(1.1)")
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


@pytest.mark.usefixtures("scratch_registry")
def test_submitits_local_executor_does_the_runs_of_a_process_with_a_plugin(
    tmp_path, tmp_path_factory
):
    pytest.importorskip("submitit")
    plugin = tmp_path_factory.mktemp("elsewhere") / "cluster_plugin_under_test.py"
    plugin.write_text(
        "import rankpool\n@rankpool.register_pool('own')\nclass Own(rankpool.AWPool2d): ..."
    )
    load_plugins([str(plugin)])
    main(["study", f"--out={tmp_path}", "--cluster=local", "--slurm=partition=gpu", *FLAGS])
    assert read_rows(tmp_path / "runs.csv")[0]["status"] == "finished"
    assert list(tmp_path.glob("jobs/*_result.pkl"))


def test_a_study_inside_an_allocation_is_not_one_of_its_ranks(tmp_path, monkeypatch):
    for name, value in ALLOCATION.items():
        monkeypatch.setenv(name, value)
    study(tmp_path, "--pools=awp", "--seeds=1")
    assert read_rows(tmp_path / "runs.csv")[0]["status"] == "finished"
    assert os.environ["SLURM_NTASKS"] == "4"


# Slurm's commands, after its manual. Each reads and leaves files beside itself.
STAND_INS = {
    "sbatch": """
        echo >> tries
        if [ -f refusal ]; then cat refusal >&2; exit 1; fi
        id=$(($(cat last 2>/dev/null || echo 0) + 1)); echo $id > last
        cp "$1" script$id; env > env$id; echo "$id|PENDING|None assigned" > state$id
        echo Submitted batch job $id""",
    "sacct": 'echo >> questions; echo "JobID|State|NodeList"; cat state*',
    "scancel": 'echo "$@" >> cancelled',
    "scontrol": 'echo "$@" >> controlled',
    "srun": "",
}
POLICY = (
    "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy "
    "(job submit limit, user's size and/or time limits)"
)
QUEUE_FULL = f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{POLICY}"


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    (folder := tmp_path / "slurm").mkdir()
    for name, script in STAND_INS.items():
        (folder / name).write_text(f'#!/bin/sh\ncd "{folder}"\n{script}\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    for name in ("FILE", "SLURM", "FIRST_RETRY", "LONGEST_RETRY"):
        monkeypatch.setattr(cluster, f"{name}_SECONDS", 0.01)
    return folder


@contextmanager
def queue(slurm, **options):
    with launched(slurm.parent / "out", 1, 1, cluster="slurm", slurm=options) as conductor:
        yield conductor.executor


def poll(call, until):
    deadline = time.monotonic() + 10
    while not (call.done() or until()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def lines(path):
    return path.read_text().splitlines()


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ({}, ["--mem=16GB", "--gpus-per-node=1", "--time=240", "--requeue"], "--partition"),
        ({"partition": "a100", "mem_gb": 8}, ["--partition=a100", "--mem=8GB"], "--mem=16"),
        ({"mem_per_cpu": "4G"}, ["--mem-per-cpu=4G"], "--mem="),
        ({"gres": "gpu:a100:1"}, ["--gres=gpu:a100:1"], "--gpus"),
        ({"gres": "tmp:10G"}, ["--gres=tmp:10G", "--gpus-per-node=1"], "--partition"),
        ({"gpus_per_node": "a100:1"}, ["--gpus-per-node=a100:1"], "--gres"),
        ({"gpus_per_node": 0}, [], "--gpus"),
        ({"additional_parameters": {"gpus": 1}}, ["--gpus=1"], "--gpus-per-node"),
        ({"time": "12:00:00"}, ["--time=12:00:00"], "--time=240"),
        ({"setup": "module load cuda"}, ["module load cuda"], "--setup"),
    ],
)
def test_slurm_options_replace_our_defaults(slurm, options, present, absent, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")  # of an allocation that the study runs in
    with queue(slurm, **options) as jobs:
        jobs.submit(int)
    script = [line.removeprefix("#SBATCH ") for line in lines(slurm / "script1")]
    assert set(present) <= set(script)
    assert not any(line.startswith(absent) for line in script)
    assert "SLURM_MEM_PER_CPU=100" not in lines(slurm / "env1")
    assert lines(slurm / "cancelled") == ["1"]


def test_slurms_forms_of_time_are_understood():
    forms = {"90": 90, "5:30": 6, "2:00:00": 120, "1-2": 1560, "1-0:30": 1470, "UNLIMITED": 0}
    assert {text: cluster._minutes(text) for text in forms} == forms


@pytest.mark.parametrize(("key", "value"), [("partitio", "gpu"), ("time", "2h"), ("nodes", 2)])
def test_a_wrong_slurm_option_is_refused(slurm, key, value):
    with pytest.raises(InputError, match=key), queue(slurm, **{key: value}):
        pass


@pytest.mark.parametrize(
    "text",
    [
        "sbatch: error: invalid partition specified: gpu",
        f"sbatch: error: QOSMaxWallDurationPerJobLimit {POLICY}",
    ],
)
def test_a_refusal_that_cannot_pass_ends_the_command(slurm, text, capsys):
    (slurm / "refusal").write_text(text)
    args = ["study", f"--out={slurm.parent / 'out'}", "--slurm=partition=gpu", *FLAGS]
    assert f"The cluster refused a job: {text}" in refusal(capsys, *args)
    assert len(lines(slurm / "tries")) == 1


@pytest.mark.parametrize("accepted", [0, 1])
def test_a_full_queue_is_waited_out(slurm, accepted, capsys):
    with queue(slurm) as jobs:
        for _ in range(accepted):
            jobs.submit(int)
        (slurm / "refusal").write_text(QUEUE_FULL)
        call = jobs.submit(int)
        poll(call, until=lambda: len(lines(slurm / "tries")) > 3)
        (slurm / "refusal").unlink()
        poll(call, until=(slurm / f"script{accepted + 1}").exists)
        assert not call.done()
        assert not (slurm / "cancelled").exists()
    assert "".join(capsys.readouterr()).count("QOSMaxSubmit") == 1


def test_a_limit_that_never_lifts_is_reported(slurm, monkeypatch):
    monkeypatch.setattr(cluster, "PATIENCE_SECONDS", 0.05)
    (slurm / "refusal").write_text(QUEUE_FULL)
    with pytest.raises(InputError, match="QOSMaxSubmit"), queue(slurm) as jobs:
        poll(jobs.submit(int), until=bool)


def test_slurm_is_asked_rarely_and_about_all_jobs_at_once(slurm, monkeypatch):
    monkeypatch.setattr(cluster, "SLURM_SECONDS", 30)
    with queue(slurm) as jobs:
        for _ in range(5):
            assert not jobs.submit(int).done()
            time.sleep(0.02)
    assert len(lines(slurm / "questions")) == 1


def test_a_suspended_job_is_awaited_a_preempted_one_sent_again_and_a_dead_one_failed(slurm):
    with queue(slurm) as jobs:
        call = jobs.submit(int)
        (slurm / "state1").write_text("1|SUSPENDED|node1\n")
        (slurm / "questions").touch()
        poll(call, until=lambda: len(lines(slurm / "questions")) > 2)
        (slurm / "state1").write_text("1|PREEMPTED|node1\n")
        poll(call, until=(slurm / "script2").exists)
        assert not call.done()
        (slurm / "state2").write_text("2|OUT_OF_MEMORY|node1\n")
        poll(call, until=bool)
        assert "Job 2 ended as OUT_OF_MEMORY" in str(call.exception())


# Sends the signal that Slurm sends as a job's time runs out.
OUT_OF_TIME = """
import os, signal
from lightning.pytorch import Callback

class OutOfTime(Callback):
    def on_train_epoch_start(self, trainer, module):
        with open("epochs", "a") as file:
            print("epoch", trainer.current_epoch, file=file)
        if trainer.current_epoch == 3 and "SLURM_RESTART_COUNT" not in os.environ:
            trainer.strategy.checkpoint_io.wait()
            signal.raise_signal(signal.SIGUSR2)
"""


def test_a_job_that_runs_out_of_time_is_requeued_and_continues(
    slurm, tmp_path, monkeypatch, request, scratch_registry
):
    from submitit.core.submission import process_job

    def run_the_job(progress, runs):
        """As the batch script does, but in this process, which has Lightning loaded."""
        monkeypatch.setattr(StudyProgress, "update", lambda *_: None)
        for name, value in (ALLOCATION | job).items():
            monkeypatch.setenv(name, value)
        with pytest.raises((KeyboardInterrupt, SystemExit)):
            process_job(tmp_path / "out/jobs")
        assert lines(slurm / "controlled") == ["requeue 1"]
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        process_job(tmp_path / "out/jobs")

    job = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "1", "SUBMITIT_EXECUTOR": "slurm"}
    for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2, signal.SIGINT):
        request.addfinalizer(partial(signal.signal, number, signal.getsignal(number)))
    monkeypatch.setenv("SUBMITIT_FOLDER", "")  # so that it is removed again
    monkeypatch.chdir(slurm)
    monkeypatch.setattr(StudyProgress, "update", run_the_job)  # called as the study waits
    (plugin := tmp_path / "time_plugin_under_test.py").write_text(OUT_OF_TIME)
    own = [f"--plugins={plugin}", "--trainer.callbacks+=time_plugin_under_test.OutOfTime"]
    main(["study", f"--out={tmp_path / 'out'}", "--slurm=time=5:00", *own, *FLAGS])
    assert lines(slurm / "epochs") == [f"epoch {epoch}" for epoch in (0, 1, 2, 3, 3)]
    assert read_result(tmp_path / "out/runs/awp/seed0")["epochs"] == 4
