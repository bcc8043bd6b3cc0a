import shutil

import numpy as np
import pytest

from rankpool.data import FewShotFolder
from rankpool.data.folders.groups import group_choice
from rankpool.errors import InputError
from tests.data.folders.test_folder_classification import (
    SPLITS,
    assert_same,
    counts,
    loaded,
    scoring,
)
from tests.image_folders import write_classes

CLASSES = ("NA", "café", "dog")
ROWS = [(f"{name}/{number:03}.png", name) for name in CLASSES for number in range(10)]


@pytest.fixture
def root(tmp_path):
    return write_classes(tmp_path / "images", CLASSES)


def text(rows=ROWS, header="path,label"):
    return "".join(f"{line}\n" for line in [header, *map(",".join, rows)])


def table(root, content):
    (path := root.parent / "labels.csv").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return {"labels": str(path), "memory_gb": 0}


def paths(data, split):
    return {"/".join(path.split("/")[-2:]) for path in getattr(data.splits, split).paths}


FORMS = {
    "clean": text(),
    "European Excel": "\ufeff" + text().replace(",", ";").replace("\n", "\r\n"),
    "tabs": text().replace(",", "\t"),
    "title and empty rows": "My images,\n\n"
    + text(header=" Path, LABEL").replace("\nd", "\n,\n\nd"),
    "more columns": text([(y, '"a, b"', f'"{x}"', "") for x, y in ROWS], "label,notes,path"),
    "shuffled and repeated": text(ROWS[::-1] + ROWS[:2]),
    "Windows": text([("C:\\me\\Images\\" + x.upper().replace("/", "\\"), y) for x, y in ROWS]),
    "from the table's folder": text([(f"./images/{x}", y) for x, y in ROWS]),
    "macOS accents": text().replace("é", "e\u0301"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_what_class_folders_do(root, form):
    assert_same(loaded(root, **table(root, FORMS[form])), loaded(root))


def test_faulty_rows_are_refused_together_or_skipped(root):
    faults = [("dog/gone.png", "dog"), ("dog\\000.png", "NA"), ("", ""), ("dog/001.png", "")]
    options = table(root, text(ROWS + faults))
    with pytest.raises(InputError) as refusal:
        loaded(root, **options)
    for line in ("row 32: dog/gone.png", "rows 22 and 33: dog\\000.png", "row 35: no label"):
        assert line in str(refusal.value)
    assert np.sum(counts(loaded(root, **options, skip_bad_files=True)), 0).tolist() == [10, 10, 9]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text(header="file,class"), "columns path and label"),
        ("", "columns path and label"),
        (text([]), "names no image"),
        (text().encode("cp1252"), "CSV UTF-8"),
        (text([*ROWS[:-1], ("dog/009.png", "Dog")]), "row 22 has the label 'dog' and row 31"),
        (text([*ROWS, ("a", "b.png", "dog")]), "row 32 has more cells than the header"),
        (text([*ROWS[:5], ('"open', "dog"), *ROWS[5:]]), "quot"),
        (text([("NA/000.png", '"N\nA"'), *ROWS[1:]]), r"row 2: N\\nA"),
        (text(header="path,label,Label"), "two columns called label"),
        (text([(*row, "tset") for row in ROWS], "path,label,split"), "row 2: tset"),
        (text([(*ROWS[0], "p1"), *ROWS[1:]], "path,label,group"), "row 3: no group"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_table_that_is_unclear_is_refused(root, content, message):
    with pytest.raises(InputError, match=message):
        loaded(root, **table(root, content))


def test_given_splits_are_kept_and_must_not_divide_a_group(root):
    rows = [(x, y, "Test" if "9" in x else "", x[-5]) for x, y in ROWS]
    data = loaded(root, **table(root, text(rows, "path,label,split,group")))
    assert paths(data, "test") == {x for x, _ in ROWS[9::10]}
    rows[0] = (*ROWS[0], "", "9")
    options = table(root, text(rows, "path,label,split,group"))
    with pytest.raises(InputError, match=r"whose group is in test too \(1\):\n  9: .*NA/000"):
        loaded(root, **options)
    assert np.sum(counts(loaded(root, **options, skip_bad_files=True))) == 29


def test_no_drawn_split_divides_a_group_or_two_that_share_an_image(root):
    shutil.copy(root / "dog/000.png", root / "dog/001.png")
    options = table(root, text([(x, y, f"P{x[-5]}") for x, y in ROWS], "path,label,group"))
    tests = set()
    for seed in range(8):
        data = loaded(root, **options, split_seed=seed)
        groups = [{path[-5].replace("1", "0") for path in paths(data, s)} for s in SPLITS]
        assert all(groups)
        assert sum(map(len, groups)) == 9
        tests.add(frozenset(groups[2]))
    assert len(tests) > 3


def test_a_new_image_of_a_training_group_does_not_test(root):
    rows = [(x, y, x[-5]) for x, y in ROWS]
    trained = loaded(root, **table(root, text(rows, "path,label,group")))
    write_classes(root, ["dog"], 2, first=10)
    rows += [("dog/010.png", "dog", min(paths(trained, "train"))[-5]), ("dog/011.png", "dog", "x")]
    data = scoring(trained, root, **table(root, text(rows, "path,label,group")))
    assert paths(data, "test") == paths(trained, "test") | {"dog/011.png"}


def test_groups_are_drawn_near_the_share_of_each_class():
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 300, 3000)
    labels = np.minimum(groups % 20, 2)
    labels[np.isin(groups, [5, 6])] = 3
    for seed in range(5):
        held = group_choice(labels, groups, 0.2, seed)
        shares = np.bincount(labels, held) / np.bincount(labels)
        np.testing.assert_allclose(shares[:3], 0.2, atol=0.05)
        assert len(set(groups[held & (labels == 3)])) == 1


def test_few_shot_splits_do_not_divide_a_group(tmp_path):
    root = write_classes(tmp_path / "images", "abcdef", 2)
    rows = [(f"{name}/00{number}.png", name, str(number)) for name in "abcdef" for number in (0, 1)]
    data = FewShotFolder(root=str(root), n_way=2, **table(root, text(rows, "path,label,group")))
    with pytest.raises(InputError, match="whose group is in test too"):
        data.setup()
