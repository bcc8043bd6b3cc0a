import gzip
import hashlib
import os
import pickle
import shutil
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from torchvision import datasets

from rankpool import data
from rankpool.data import CIFAR10, FashionMNIST, Omniglot, cache, download
from rankpool.errors import InputError
from rankpool.runs.building import create_data
from tests.helpers import resolved
from tests.miniatures import labelled_images, write_downloads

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

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=served)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        resources = [(name, md5(name)) for name, _ in datasets.FashionMNIST.resources]
        zips = {name: md5(f"{name}.zip") for name in datasets.Omniglot.zips_md5}
        monkeypatch.setattr(download, "RETRY_PAUSES", (0, 0, 0))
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


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    folders = tmp_path_factory.mktemp("downloads"), tmp_path_factory.mktemp("unpacked")
    write_downloads(*folders)
    return folders


@pytest.fixture
def full_mirror(mirror, downloads, monkeypatch):
    """It also stands in for the servers of the data sets that torchvision's classes fetch."""
    shutil.copytree(downloads[0], mirror, dirs_exist_ok=True)
    url = datasets.FashionMNIST.mirrors[0]

    def md5(path):
        return hashlib.md5(path.read_bytes()).hexdigest()

    for kind in (datasets.MNIST, datasets.KMNIST):
        monkeypatch.setattr(kind, "mirrors", [url])
        monkeypatch.setattr(kind, "resources", datasets.FashionMNIST.resources)
    for kind in (datasets.CIFAR100, datasets.STL10):
        monkeypatch.setattr(kind, "url", url + kind.filename)
        monkeypatch.setattr(kind, "tgz_md5", md5(mirror / kind.filename))
        for files in ("train_list", "test_list"):
            own = [[n, md5(downloads[1] / kind.base_folder / n)] for n, _ in getattr(kind, files)]
            monkeypatch.setattr(kind, files, own)
    monkeypatch.setitem(datasets.CIFAR100.meta, "md5", None)
    names = {split: f"{split}_32x32.mat" for split in ("train", "test")}
    addresses = {split: [url + name, name, md5(mirror / name)] for split, name in names.items()}
    monkeypatch.setattr(datasets.SVHN, "split_list", addresses)
    return mirror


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


def answer(monkeypatch, failures=0, delay=0):
    """Make the mirror fail at first, or be slow, and return the list of its requests."""
    requests = []

    def get(handler):
        requests.append(handler.path)
        time.sleep(delay)
        if len(requests) <= failures:
            return handler.send_error(503)
        return SimpleHTTPRequestHandler.do_GET(handler)

    monkeypatch.setattr(QuietHandler, "do_GET", get)
    return requests


def test_a_busy_server_is_asked_again_but_not_for_ever(mirror, tmp_path, monkeypatch):
    requests = answer(monkeypatch, failures=6)
    with pytest.raises(InputError, match="503"):
        CIFAR10(root=tmp_path / "new").load()
    assert len(requests) == 4
    assert len(CIFAR10(root=tmp_path / "new").load().test) == 10


def test_ranks_that_start_together_download_once(mirror, tmp_path, monkeypatch):
    requests, source = answer(monkeypatch, delay=0.1), datasets.CIFAR10

    def obtain(_):
        download.download(source.url, tmp_path / source.filename, source.tgz_md5)
        download.extract(tmp_path / source.filename, tmp_path / source.base_folder)

    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(obtain, range(3)))
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("name", "side", "channels", "third_class"),
    [
        ("MNIST", 28, 1, "2 - two"),
        ("KMNIST", 28, 1, "su"),
        ("CIFAR100", 32, 3, "c2"),
        ("SVHN", 32, 3, "2"),
        ("STL10", 96, 3, "c"),
    ],
)
def test_torchvisions_sets_come_by_name(name, side, channels, third_class, full_mirror, tmp_path):
    pixels, labels = labelled_images(21, side, channels, seed=21)
    for _ in range(2):
        splits = create_data(resolved(f"--data={name}", f"--data.root={tmp_path / 'new'}")).load()
        np.testing.assert_array_equal(splits.test.pixels.permute(0, 3, 1, 2), pixels)
        np.testing.assert_array_equal(splits.test.labels, labels)
        assert (len(splits.train), len(splits.val), splits.classes[2]) == (50, 10, third_class)
        shutil.rmtree(full_mirror, ignore_errors=True)


def test_torchvisions_files_are_read_again_only_once_changed(full_mirror, tmp_path, monkeypatch):
    data.MNIST(root=tmp_path).load()  # this one downloads
    data.MNIST(root=tmp_path).load()
    with monkeypatch.context() as patch:
        patch.delattr(datasets.MNIST, "__getitem__")
        assert len(data.MNIST(root=tmp_path).load().test) == 21
    assert data.MNIST(root=tmp_path, image_size=14).load().test.shape == (14, 14, 1)
    os.truncate(tmp_path / "MNIST/raw/t10k-images-idx3-ubyte", 60)
    with pytest.raises(InputError, match=f"Delete any damaged copy at {tmp_path}/MNIST/raw"):
        data.MNIST(root=tmp_path).load()


def test_a_failed_download_by_torchvision_is_a_sentence(full_mirror, tmp_path):
    shutil.rmtree(full_mirror)
    with pytest.raises(InputError, match=r"404.*point --data.root"):
        data.SVHN(root=tmp_path).load()


def test_ranks_let_torchvision_download_once(full_mirror, tmp_path, monkeypatch):
    requests = answer(monkeypatch, delay=0.02)
    data.CIFAR100(root=tmp_path / "alone").datasets()
    alone = len(requests)
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(lambda _: data.CIFAR100(root=tmp_path / "shared").datasets(), range(3)))
    assert len(requests) == 2 * alone


@pytest.mark.parametrize("name", ["cifar-10-python.tar.gz", "images_background.zip"])
@pytest.mark.parametrize("length", [0, 200])
def test_an_archive_is_fetched_again_only_if_damaged(name, length, mirror, tmp_path, monkeypatch):
    requests, content = answer(monkeypatch), (mirror / name).read_bytes()
    url, path = f"{datasets.Omniglot.download_url_prefix}/{name}", tmp_path / name
    path.write_bytes(content)
    download.download(url, path, "the checksum of another packing")
    assert not requests
    os.truncate(path, length)
    download.download(url, path, hashlib.md5(content).hexdigest())
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("name", "kind"), [("../outside", tarfile.REGTYPE), ("set/link", tarfile.SYMTYPE)]
)
def test_an_archive_writes_nothing_outside_its_folder(name, kind, tmp_path):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, str(tmp_path)
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        archive.addfile(member)
    with pytest.raises(InputError, match="not a plain file inside"):
        download.extract(tmp_path / "set.tar.gz", tmp_path / "set")
    assert [path.name for path in tmp_path.iterdir()] == ["set.tar.gz"]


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
def test_truncated_file_is_named_even_after_it_was_cached(name, file, root, mirror):
    shutil.rmtree(mirror)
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
    (entry,) = (tmp_path / "cache").glob("*.npz")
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
