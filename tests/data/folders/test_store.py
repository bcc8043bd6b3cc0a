import errno
import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from rankpool.data import cache
from rankpool.data.folders import progress, reading
from rankpool.data.folders.store import store_folder
from tests.data.folders.test_folder_classification import assert_same, loaded
from tests.image_folders import write_classes

BYTES = 30 * 16 * 16 * 3  # of a folder from `write_classes`


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("RANKPOOL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def decodes(monkeypatch):
    """Returns the number of files that have been decoded."""
    names = ("decode_and_identify", "decode_image")
    spies = [Mock(wraps=getattr(reading, name)) for name in names]
    for name, spy in zip(names, spies, strict=True):
        monkeypatch.setattr(reading, name, spy)
    return lambda: sum(spy.call_count for spy in spies)


def sizes():
    return [path.stat().st_size for path in store_folder().iterdir()]


@pytest.mark.parametrize("channels", [None, 1])
def test_cached_pixels_of_every_kind_are_those_of_the_files(tmp_path, decodes, channels):
    write_classes(tmp_path, ["a"], 64, channels=1)
    write_classes(tmp_path, ["b"], 70)
    Image.fromarray(np.arange(256, dtype=np.uint16).reshape(16, 16)).save(tmp_path / "b/deep.png")
    options = {"memory_gb": 0, "workers": 0, "channels": channels}
    data = loaded(tmp_path, **options)
    list(data.loader("train"))
    assert decodes() == 135
    assert sizes() == [256 * (64 + 64 * 3 + 7 * 3 * 4)]
    assert_same(data, loaded(tmp_path, **options, disk_gb=0))
    assert decodes() > 135


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, BYTES // 2)])
def test_a_run_outlives_its_pixel_file_and_the_next_writes_it_again(tmp_path, damage):
    held, streamed = loaded(write_classes(tmp_path)), loaded(tmp_path, memory_gb=0)
    damage(*store_folder().iterdir())
    assert_same(streamed, held)
    assert_same(loaded(tmp_path), held)
    assert sizes() == [BYTES]


def test_the_cache_keeps_to_its_bound_and_drops_what_was_read_longest_ago(tmp_path, capsys):
    def file_of(name, room=2.5):
        data = loaded(tmp_path / name, memory_gb=0, disk_gb=room * BYTES / 1e9)
        return data.splits.train.pixel_file and data.splits.train.pixel_file.path

    for name in "abcd":
        write_classes(tmp_path / name)
    for age, name in enumerate("ab"):
        os.utime(file_of(name), (age, age))
    assert {file_of("a"), file_of("c")} == set(store_folder().iterdir())
    assert file_of("d", room=0.9) is None
    assert "decoded in every epoch" in capsys.readouterr().out
    assert sizes() == [BYTES, BYTES]


@pytest.mark.parametrize("fault", ["full", "unwritable"])
def test_a_run_does_without_a_cache_that_cannot_be_written(tmp_path, monkeypatch, fault):
    root = write_classes(tmp_path / "images")
    with monkeypatch.context() as patch:
        if fault == "full":
            patch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space")))
        else:
            patch.setenv("RANKPOOL_CACHE", str(root / "cat" / "000.png" / "cache"))
        data = loaded(root, memory_gb=0)
    assert not list(store_folder().glob("*"))
    assert_same(data, loaded(root))


def test_of_runs_that_start_together_one_decodes(tmp_path, decodes):
    write_classes(tmp_path)
    cache._latest.clear()
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(loaded, [tmp_path] * 3)
    assert decodes() == 30
    for other in others:
        assert_same(other, first)


def test_a_log_shows_the_progress_of_a_long_set_up(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    loaded(write_classes(tmp_path))
    assert "Reading 30 images: 100%" in capsys.readouterr().err
