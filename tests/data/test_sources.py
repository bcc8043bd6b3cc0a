import gzip
import hashlib
import os
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from torchvision import datasets

from rankpool.data import CIFAR10, FashionMNIST, Omniglot, cache
from rankpool.errors import InputError
from tests.miniatures import labelled_images

SOURCES = {
    "fashion": FashionMNIST,
    "cifar": CIFAR10,
    "omniglot": partial(Omniglot, split_sizes=(8, 5, 5)),
}


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture
def mirror(data_root, tmp_path, monkeypatch):
    """A loopback server with the miniatures' archives, in place of the real addresses."""
    served = shutil.copytree(data_root / "FashionMNIST/raw", tmp_path / "served")
    shutil.make_archive(served / "cifar-10-python", "gztar", data_root, "cifar-10-batches-py")
    for name in datasets.Omniglot.zips_md5:
        shutil.make_archive(served / name, "zip", data_root / "omniglot-py", name)

    def md5(name):
        return hashlib.md5((served / name).read_bytes()).hexdigest()

    with HTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=served)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        resources = [(name, md5(name)) for name, _ in datasets.FashionMNIST.resources]
        zips = {name: md5(f"{name}.zip") for name in datasets.Omniglot.zips_md5}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [f"{url}/"])
        monkeypatch.setattr(datasets.FashionMNIST, "resources", resources)
        monkeypatch.setattr(datasets.CIFAR10, "url", f"{url}/cifar-10-python.tar.gz")
        monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", md5("cifar-10-python.tar.gz"))
        monkeypatch.setattr(datasets.Omniglot, "download_url_prefix", url)
        monkeypatch.setattr(datasets.Omniglot, "zips_md5", zips)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield served
        server.shutdown()


@pytest.fixture
def root(data_root, tmp_path):
    return shutil.copytree(data_root, tmp_path / "data")


@pytest.mark.parametrize("name", SOURCES)
def test_download_gives_the_same_data_and_happens_once(name, mirror, data_root, tmp_path):
    expected = SOURCES[name](root=data_root).load()
    for _ in range(2):
        actual = SOURCES[name](root=tmp_path / "new").load()
        assert torch.equal(actual.test.pixels, expected.test.pixels)
        shutil.rmtree(mirror, ignore_errors=True)


@pytest.mark.parametrize(("fault", "cause"), [("absent", "404"), ("cut short", "checksum")])
@pytest.mark.parametrize("name", SOURCES)
def test_failed_download_says_where_the_file_goes(name, fault, cause, mirror, tmp_path):
    for path in mirror.iterdir():
        path.unlink() if fault == "absent" else path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{cause}.*put it in {tmp_path / 'new'}"):
        SOURCES[name](root=tmp_path / "new").load()
    assert not [path for path in tmp_path.glob("new/**/*") if path.is_file()]


def test_pixels_and_labels_are_the_files(root):
    for archive in root.glob("FashionMNIST/raw/t10k*.gz"):  # torchvision leaves them unpacked
        archive.with_suffix("").write_bytes(gzip.decompress(archive.read_bytes()))
        archive.unlink()
    for source, shape in [(FashionMNIST, (21, 28, 1, 21)), (CIFAR10, (10, 32, 3, 5))]:
        test, (pixels, labels) = source(root=root).load().test, labelled_images(*shape)
        np.testing.assert_array_equal(test.pixels.permute(0, 3, 1, 2), pixels)
        np.testing.assert_array_equal(test.labels, labels)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("fashion", "FashionMNIST/raw/t10k-images-idx3-ubyte.gz"),
        ("cifar", "cifar-10-batches-py/data_batch_3"),
        ("omniglot", "omniglot-py/images_evaluation/Beta/character02/0002_01.png"),
    ],
)
def test_truncated_file_is_named_even_after_it_was_cached(name, file, root):
    SOURCES[name](root=root).load()
    os.truncate(root / file, 60)
    with pytest.raises(InputError, match=f"Cannot read {root / file}"):
        SOURCES[name](root=root).load()


def test_short_idx_file_gives_both_sizes(root):
    archive = root / "FashionMNIST/raw/t10k-labels-idx1-ubyte.gz"
    archive.with_suffix("").write_bytes(gzip.decompress(archive.read_bytes())[:-1])
    with pytest.raises(InputError, match="28 bytes where its header promises 29"):
        FashionMNIST(root=root).load()


def test_missing_files_are_noticed(root):
    (root / "cifar-10-batches-py/test_batch").unlink()
    with pytest.raises(InputError, match="test_batch"):
        CIFAR10(root=root).load()
    with pytest.raises(InputError, match="18 characters where 1623"):
        Omniglot(root=root).load()
    (root / "omniglot-py/images_evaluation/Beta/character02/0002_01.png").unlink()
    with pytest.raises(InputError, match="Beta/character02 has 3 drawings and others have 4"):
        SOURCES["omniglot"](root=root).load()


def test_cifar_pickle_cannot_run_code(root):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(root / "made"),)

    (root / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(InputError, match="mkdir, which is not an array"):
        CIFAR10(root=root).load()
    assert not (root / "made").exists()


def test_cache_decodes_once_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKPOOL_CACHE", str(tmp_path / "cache"))
    source, decoded = tmp_path / "source", []

    def read():
        def decode():
            decoded.append(source.read_text())
            return {"size": np.array(len(decoded[-1]))}

        cache._latest.clear()  # as in a new process
        return cache.cached("key", [source], decode)["size"]

    source.write_text("one")
    assert (read(), read()) == (3, 3)
    source.write_text("three")
    assert (read(), decoded) == (5, ["one", "three"])
    (entry,) = (tmp_path / "cache").iterdir()
    os.truncate(entry, 100)
    assert read() == 5


@pytest.mark.parametrize("class_split", ["shuffled", "sorted"])
def test_omniglot_has_the_papers_disjoint_split(class_split):
    parts = Omniglot(class_split=class_split).split_classes([f"A/{n}" for n in range(1623)])
    assert [len(part) for part in parts] == [1200, 211, 211]
    assert len(np.unique(np.concatenate(parts))) == 1622
    assert (parts[0].max() == 1199) == (class_split == "sorted")


def test_vinyals_split_cuts_gurmukhi():
    names = ["Greek/character01", "Hebrew/character01", "ULOG/character01"]
    names += ["Gurmukhi/character41", "Gurmukhi/character42"]
    parts = Omniglot(class_split="vinyals").split_classes(names)
    assert [part.tolist() for part in parts] == [[0, 3], [1], [2, 4]]
