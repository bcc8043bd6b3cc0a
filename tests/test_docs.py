"""Runs the code and commands of each page from top to bottom, on miniature data.

A block whose first line is a comment with a file name is saved as that file. A block after
`<!-- not run: ... -->` is passed over.
"""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rankpool.cli import main
from rankpool.networks import registry as networks
from rankpool.pooling import registry as pools
from tests.miniatures import OMNIGLOT_FLAGS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^(<!-- not run: [^\n]*\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
BRIEF = [
    *(f"--trainer.limit_{split}_batches=1" for split in ("train", "val", "test")),
    *("--trainer.logger=false", "--trainer.accelerator=cpu"),
]


def shortened(args):
    line = " ".join(args)
    if args[0] not in ("fit", "study", "sweep") or re.search("--(resume|help|print_config)", line):
        return args
    extra = [*BRIEF]
    if "max_epochs" not in line or "cifar10" in line:
        extra += ["--trainer.max_epochs=2", "--finetune.start_epoch=1"]
    if "omniglot" in line:
        extra += OMNIGLOT_FLAGS
    if "cifar10_resnet18" in line:
        extra.append("--model.network_options.width=2")
    if args[0] != "fit":
        extra += ["--workers=0", *(["--seeds=2"] if args[0] == "study" else [])]
    return [*args, *extra]


@pytest.fixture
def workspace(data_root, tmp_path, monkeypatch):
    shutil.copytree(data_root, tmp_path / "data")
    rng = np.random.default_rng(0)
    for folder in ["new", *(f"photos/class{number}" for number in range(12))]:
        (tmp_path / folder).mkdir(parents=True)
        for number in range(8):
            pixels = rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / folder / f"{number}.png")
    monkeypatch.chdir(tmp_path)
    # What a page registers must not reach the tests that go through a whole registry.
    monkeypatch.setattr(pools, "_methods", dict(pools._methods))
    monkeypatch.setattr(networks, "_builders", dict(networks._builders))
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


# These have only commands that take hours or need other machines, or nothing to run.
NOT_RUN = (
    "code-map.md",
    "devices.md",
    "layer-speed.md",
    "results.md",
    "training-speed.md",
    "table.md",
)


def examples(page):
    """(file name or None, language, text) of each Python block, command and file that is run."""
    for skipped, language, body in BLOCK.findall(page.read_text(encoding="utf-8")):
        file = re.match(r"# (\w+\.(?:py|yaml))\n", body)
        if not skipped and (file or language == "python"):
            yield file and file[1], language, body
        elif not skipped and language == "sh":
            lines = body.replace("\\\n", " ").splitlines()
            yield from (
                (None, "sh", line) for line in lines if re.match("rankpool |scripts/run ", line)
            )


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in NOT_RUN], ids=lambda page: page.name
)
def test_examples_run(page, workspace):
    namespace, done = {}, 0
    for file, language, body in examples(page):
        if file:
            (workspace / file).write_text(body)
        elif language == "python":
            exec(compile(body, page.name, "exec"), namespace)
        else:
            main(shortened(shlex.split(body, comments=True)[1:]))
        done += not file
    assert done


def test_the_other_pages_have_nothing_to_run():
    assert [page.name for page in PAGES if page.name in NOT_RUN and any(examples(page))] == []


def test_each_change_takes_under_25_lines():
    blocks = [
        body for _, language, body in examples(ROOT / "docs/changing.md") if language == "python"
    ]
    assert len(blocks) >= 3
    assert max(body.count("\n") for body in blocks) < 25


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, link
