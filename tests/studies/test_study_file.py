import pytest

from rankpool.errors import InputError
from rankpool.studies.plan import Cell
from rankpool.studies.study_file import create_plan, parse_seeds


def plan_of(tmp_path, text, **options):
    (tmp_path / "mine.yaml").write_text(text)
    return create_plan(str(tmp_path / "mine.yaml"), **options)


@pytest.mark.parametrize(
    ("given", "seeds"),
    [(3, [0, 1, 2]), ("10-12", [10, 11, 12]), ("7, 3", [3, 7]), ("4,", [4]), ([4], [4])],
)
def test_seeds(given, seeds):
    assert parse_seeds(given) == seeds


@pytest.mark.parametrize("given", [0, -1, "", "a", "5-3", "1,1", [], 2.5, 10**9, f"{2**32},"])
def test_bad_seeds(given):
    with pytest.raises(InputError):
        parse_seeds(given)


def test_an_arm_wins_over_flags_and_flags_over_the_file(tmp_path):
    text = """
        config: fashion_mnist
        settings: {trainer: {max_epochs: 9}}
        arms:
          max:
          fast: {optimizer: {init_args: {lr: 1e-2}, class_path: SGD}}
    """
    plan = plan_of(tmp_path, text, flags={"optimizer.lr": 1})
    shared = [["fashion_mnist"], {"trainer.max_epochs": 9}, {"optimizer.lr": 1}]
    assert [plan.layers(cell) for cell in plan.cells] == [
        [*shared, {"model.pool": "max"}],
        [*shared, {"optimizer.class_path": "SGD", "optimizer.lr": 0.01}],
    ]
    assert (plan.name, plan.baseline) == ("mine", "max")


def test_options_replace_the_files_arms_grid_and_seeds():
    grid = {"optimizer.lr": [1e-3, 0.01]}
    plan = create_plan("paper_fashion_mnist", arms="avg,lp", grid=grid, seeds="2")
    assert [(cell.arm, cell.grid["optimizer.lr"], cell.seeds) for cell in plan.cells] == [
        (arm, rate, [0, 1]) for arm in ("avg", "lp") for rate in (0.001, 0.01)
    ]


def test_an_arm_has_its_own_experiment_and_grid(tmp_path):
    (tmp_path / "tuned.yaml").touch()
    plan = plan_of(
        tmp_path, "arms: {max: , b: {config: tuned.yaml, grid: {model.pool_lr: [1, 2]}}}"
    )
    assert [plan.layers(cell) for cell in plan.cells[1:]] == [
        [[str(tmp_path / "tuned.yaml")], {}, {}, {"model.pool_lr": rate}] for rate in (1, 2)
    ]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("model: {pool: max}", {}, "has the key 'model'"),
        ("arms:\n  a: {}\n  a: {}", {}, "a is given twice"),
        ("arms: {a: 3}", {}, "`name: value` pairs"),
        ("", {"arms": "max,max"}, "max is given twice"),
        ("", {"arms": ","}, "needs arms"),
        ("grid: {optimizer.lr: 0.1}", {}, "needs a list"),
        ("", {"grid": {"optimizer.lr": [1e-3, 0.001]}}, "given twice"),
        ("", {"grid": {"optimizer.lr": []}}, "needs a list"),
        ("grid: {model.pool: [a, b]}", {}, "a grid varies it"),
        ("", {"flags": {"model.pool": "avg"}}, "would have no effect"),
        ("grid: {optimizer.lr: [1]}", {"flags": {"optimizer": {"lr": 2}}}, "would have no effect"),
        ("", {"flags": {"seed_everything": 1}}, "--seeds"),
        ("arms: {a: {run_dir: x}}", {}, "--out"),
        ("", {"grid": {f"k{n}": range(10) for n in range(12)}}, "takes up to"),
        ("arms: {a: {finetune.weights_from: 'arm:b'}}", {}, "'b', which is not in the study"),
        ("arms: {a: {finetune.weights_from: 'arm:a'}}", {}, "circle: a -> a"),
    ],
)
def test_refusals(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        plan_of(tmp_path, text, **options).ordered()


def test_every_name_gets_a_folder_of_its_own_inside_the_study():
    names = ["a", "A", "a/b", "a b", "a_b", "..", ".", "../x", "日本", "中国", "x" * 300]
    folders = [Cell(name).folder.removeprefix("runs/") for name in names]
    assert len({folder.lower() for folder in folders}) == len(names)
    assert all("/" not in f and not f.startswith(".") and len(f) < 100 for f in folders)
