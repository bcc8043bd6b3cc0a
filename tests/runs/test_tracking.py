import gzip
import json
import os
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import wandb
from click.testing import CliRunner
from lightning.pytorch import Trainer
from wandb.cli.cli import sync

from rankpool.cli import main
from rankpool.errors import InputError
from rankpool.run_folder import RunFolder
from rankpool.runs import tracking
from tests.helpers import QUICK, fit, resolved


class StandIn(BaseHTTPRequestHandler):
    """As much of W&B's server as one run needs. It keeps history by line number, as that does."""

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        answer = {}
        if server.status != 200:
            pass
        elif self.command == "PUT":
            server.files.append(self.path)
        elif self.path.endswith("file_stream"):
            if lines := json.loads(body).get("files", {}).get("wandb-history.jsonl"):
                server.history.update(enumerate(lines["content"], lines["offset"]))
        elif self.path == "/graphql":
            answer = {"data": self.graphql(**json.loads(body))}
        self.send_response(server.status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_PUT = do_POST

    def graphql(self, query, variables=None, **_):
        server = self.server
        server.queries.append(query)
        if "upsertBucket" in query:
            project = {"name": "rankpool", "entity": {"name": "me"}}
            run = {"id": "1", "name": variables["name"], "project": project}
            return {"upsertBucket": {"bucket": run}}
        if "createRunFiles" in query:
            files = [{"name": n, "uploadUrl": f"{server.url}/{n}"} for n in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "historyLineCount" in query and server.history:
            run = {
                "historyLineCount": len(server.history),
                "historyTail": json.dumps([server.history[max(server.history)]]),
                "wandbConfig": '{"t": 1}',
                "eventsTail": "[]",
            }
            run |= dict.fromkeys(["config", "summaryMetrics"], "{}")
            return {"model": {"bucket": run | {"eventsLineCount": 0, "logLineCount": 0}}}
        return {}

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """W&B starts afresh, logged in to a stand-in, for a user whose home cannot be written."""
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.status, server.history, server.files, server.queries = 200, {}, [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        wandb.teardown()
        for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_"))]:
            monkeypatch.delenv(name)
        monkeypatch.chdir(tmp_path)  # `wandb sync` leaves its log there
        (tmp_path / "file").touch()
        monkeypatch.setenv("HOME", str(tmp_path / "file/home"))
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setattr(tracking, "_reported", set())
        monkeypatch.setattr(tracking, "_server_failed", False)
        yield server
        started = time.monotonic()
        wandb.teardown()
        assert time.monotonic() - started < 10  # this is what the process does as it exits
        server.shutdown()


def log_a_run(path, *flags, meanwhile=lambda run: None):
    trainer = Trainer(accelerator="cpu", logger=False)
    scores = {"accuracy": 0.5, "class_accuracy": {"a": 1.0, "b": 0.0}, "confusion_matrix": None}
    with tracking.tracked(trainer, RunFolder(path), resolved(*flags)):
        run = tracking.wandb_run(trainer)
        was = SimpleNamespace(offline=run.offline, disabled=run.disabled)
        meanwhile(run)
        trainer.logger.log_hyperparams({"step": run.step})
        tracking.log_result(trainer, {"test": scores})
    return was


def test_an_online_run_reaches_the_server(server, tmp_path, capsys):
    assert not log_a_run(tmp_path / "run").offline
    assert json.loads(server.history[0])["test/acc"] == 0.5
    assert any("class_accuracy" in name for name in server.files)
    assert f"W&B: {server.url}" in capsys.readouterr().out


@pytest.mark.parametrize("trouble", [503, 401, "unreachable"])
def test_runs_go_on_offline_and_say_so_once(trouble, server, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(tracking.WAIT_SECONDS, "init_timeout", 0.5)
    server.status, started = trouble, time.monotonic()
    if trouble == "unreachable":
        server.shutdown()
        server.server_close()
    assert log_a_run(tmp_path / "first").offline
    assert log_a_run(tmp_path / "second").offline
    assert time.monotonic() - started < 15
    assert not list(tmp_path.glob("second/wandb/run-*"))  # it did not try again
    assert capsys.readouterr().err.count("Runs go on offline") == 1


def test_the_wait_at_the_end_is_bounded(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.5")
    started = time.monotonic()
    assert not log_a_run(tmp_path / "a", meanwhile=lambda _: setattr(server, "status", 503)).offline
    assert time.monotonic() - started < 15
    assert log_a_run(tmp_path / "b").offline

    server.status, advice = 200, capsys.readouterr().err.split("`wandb sync ")[1].split("`")[0]
    assert not server.history
    assert CliRunner().invoke(sync, advice).exit_code == 0
    assert json.loads(server.history[0])["test/acc"] == 0.5


def test_runs_outlive_wandbs_helper_process(server, tmp_path, capsys):
    def kill_helper(run):
        helper = wandb.setup().assert_service()._proc._process
        helper.kill()
        helper.wait()

    log_a_run(tmp_path / "first", meanwhile=kill_helper)
    assert capsys.readouterr().err.count("log is incomplete") == 1
    log_a_run(tmp_path / "second")
    assert server.history


def test_a_run_does_without_a_wandb_that_cannot_start(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("wandb.sdk.lib.service.service_process.get_core_path", lambda: "/no/such")
    assert log_a_run(tmp_path / "run").disabled
    assert "nothing is logged" in capsys.readouterr().err


def test_a_disabled_wandb_is_silent(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert log_a_run(tmp_path / "run").disabled
    assert (capsys.readouterr().err, server.queries) == ("", [])


def test_a_wrong_setting_is_refused(server, tmp_path):
    with pytest.raises(InputError, match="a/b"):
        log_a_run(tmp_path / "run", "--wandb.project=a/b")


def test_a_callbacks_table_is_staged_in_its_own_runs_folder(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for path in (tmp_path / "first", tmp_path / "second"):
        log_a_run(path, meanwhile=lambda run: run.log({"mine": wandb.Table(["a"], [[1]])}))
        assert list(path.glob("wandb/artifacts/staging/*"))


def test_a_resumed_offline_run_syncs_whole_from_elsewhere(server, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        fit(tmp_path / "run", *QUICK, wandb=True)
        main(["fit", f"--resume={tmp_path / 'run'}", "--trainer.max_epochs=6"])
        wandb.teardown()
    assert not server.queries
    shutil.move(tmp_path / "run", tmp_path / "moved")
    done = CliRunner().invoke(sync, [str(tmp_path / "moved/wandb")])
    assert done.exit_code == 0, done.output

    rows = [json.loads(line) for _, line in sorted(server.history.items())]
    assert [row["epoch"] for row in rows if "train/loss" in row] == [0, 1, 2, 3, 4, 5]
    tables = [v["path"] for row in rows for k, v in row.items() if k.endswith("_table")]
    assert all(any(kind in path for path in tables) for kind in ("trajectories", "confusion"))
    assert {f"/{path}" for path in tables} <= set(server.files)
    assert not any("createArtifact" in query for query in server.queries)
