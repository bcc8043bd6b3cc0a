"""`torch.compile`, by the flag and on a whole task. Dynamo traces, and nothing is generated."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Trainer

from rankpool.data import Digits
from rankpool.tasks import Classifier, base
from tests.helpers import QUICK, assert_same_run, fit


@pytest.fixture
def graphs(monkeypatch):
    def backend(graph, inputs):
        found.append(graph)
        return graph

    found = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    yield found
    base._compiled.cache_clear()
    torch.compiler.reset()


def test_the_flag_compiles_one_graph_a_phase_and_changes_nothing(graphs, tmp_path):
    fit(tmp_path / "plain", *QUICK)
    fit(tmp_path / "compiled", *QUICK, "--model.compile=true")
    assert len(graphs) == 2
    assert_same_run(tmp_path / "compiled", tmp_path / "plain")


def test_a_whole_task_is_not_compiled_again_for_each_step(graphs):
    task = torch.compile(Classifier(network_options={"widths": [4]}))
    limits = {"max_epochs": 2, "limit_train_batches": 10, "limit_val_batches": 2}
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, recompile_limit=3):
        Trainer(accelerator="cpu", barebones=True, **limits).fit(task, Digits(batch_size=8))
    assert any("rank_pool" in graph.code for graph in graphs)
