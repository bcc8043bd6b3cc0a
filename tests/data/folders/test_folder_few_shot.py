import shutil

import pytest
import torch

from rankpool.data import FewShotFolder
from rankpool.errors import InputError
from tests.image_folders import write_classes

OPTIONS = {"n_way": 2, "val_episodes": 4, "test_episodes": 4}


def loaded(root, **options):
    data = FewShotFolder(root=str(root), **OPTIONS | options)
    data.setup()
    return data


def classes(data):
    splits = data.splits
    parts = (splits.train, splits.val, splits.test)
    return ["".join(splits.classes[label] for label in part.labels.unique()) for part in parts]


def test_a_flat_folder_is_split_by_class(tmp_path):
    parts = classes(loaded(write_classes(tmp_path, "abcdefg", 2)))
    assert list(map(len, parts)) == [3, 2, 2]
    assert sorted("".join(parts)) == list("abcdefg")
    with pytest.raises(InputError, match=r"--data\.n_way=2"):
        loaded(tmp_path, n_way=3)


def test_split_folders_with_their_own_classes_are_kept(tmp_path):
    for split, names in {"train": "abc", "val": "de", "test": "fg"}.items():
        write_classes(tmp_path / split, names, 2)
    assert classes(loaded(tmp_path)) == ["abc", "de", "fg"]
    write_classes(tmp_path / "test", "a", 1, first=7)
    with pytest.raises(InputError, match=r"in train too \(1\):\n.*test/a/007\.png"):
        loaded(tmp_path)


def test_split_folders_that_repeat_the_classes_are_pooled(tmp_path):
    write_classes(tmp_path / "train", "abcdef", 2)
    write_classes(tmp_path / "test", "abcdef", 1, first=2)
    data = loaded(tmp_path)
    assert sorted("".join(classes(data))) == list("abcdef")
    assert len(data.splits.test) == 6


def test_a_copy_is_used_once_and_never_in_two_classes(tmp_path):
    write_classes(tmp_path, "abcdef", 2)
    shutil.copy(tmp_path / "a" / "000.png", tmp_path / "a" / "copy.png")
    splits = loaded(tmp_path).splits
    assert len(splits.train) + len(splits.val) + len(splits.test) == 12
    shutil.copy(tmp_path / "b" / "000.png", tmp_path / "c" / "copy.png")
    with pytest.raises(InputError, match=r"b/000\.png = .*c/copy\.png"):
        loaded(tmp_path)


def test_a_trained_network_is_tested_on_classes_that_it_has_not_seen(tmp_path):
    trained = loaded(write_classes(tmp_path / "own", "abcdefg", 3))

    def scoring(root):
        data = FewShotFolder(root=str(root), **OPTIONS)
        data.load_state_dict(trained.state_dict())
        data.adopt(trained.spec)
        data.setup()
        return data

    for split in ("val", "test"):
        again = scoring(tmp_path / "own").loader(split)
        torch.testing.assert_close(list(again), list(trained.loader(split)))
    new = scoring(write_classes(tmp_path / "new", "xy", 2))
    assert classes(new) == ["", "", "xy"]
    assert sum(len(batch.labels) for batch in new.loader("test")) == 4
