from functools import partial

import pytest
import torch

from rankpool.data import ClassificationData, Digits, Omniglot, Splits, TensorImages
from rankpool.errors import InputError
from tests.helpers import QUICK, fit, refusal

LEAK = "would now validate or test it"


@pytest.fixture
def omniglot(data_root):
    return partial(Omniglot, root=data_root, split_sizes=(8, 5, 5), n_way=4, test_episodes=9)


def ready(data):
    data.setup()
    return data


def scoring(trained, data):
    data.load_state_dict(ready(trained).state_dict())
    data.adopt(trained.spec)
    return data


@pytest.mark.parametrize("change", [{"split_seed": 1}, {"class_split": "sorted"}])
def test_another_class_split_is_not_scored(omniglot, change):
    with pytest.raises(InputError, match=f"{LEAK}.*episode_seed"):
        scoring(omniglot(), omniglot(**change)).test_dataloader()


def test_the_episode_seed_draws_other_episodes_of_the_same_classes(omniglot):
    def episodes(**options):
        data = scoring(omniglot(split_seed=3), omniglot(split_seed=3, **options))
        return torch.cat([batch.images[batch.query] for batch in data.test_dataloader()])

    assert torch.equal(episodes(), episodes(episode_seed=3))
    assert not torch.equal(episodes(), episodes(episode_seed=0))


@pytest.mark.parametrize("change", [{"episode_seed": 1}, {"n_shot": 2}, {"test_episodes": 8}])
def test_a_fingerprint_covers_what_decides_the_episodes(omniglot, change):
    data, other = ready(omniglot()), ready(omniglot(**change))
    assert data.fingerprint("train") == other.fingerprint("train")
    assert data.fingerprint("test") != other.fingerprint("test")


@pytest.mark.parametrize("change", [{"split_seed": 1}, {"val_fraction": 0.2}])
def test_only_the_split_that_leaks_is_refused(change):
    data = scoring(Digits(), Digits(**change))
    assert len(data.test_dataloader())
    with pytest.raises(InputError, match=LEAK):
        data.val_dataloader()


def test_a_continued_run_remembers_all_that_it_has_trained_on():
    continued = ready(Digits(val_fraction=0.05))
    continued.load_state_dict(ready(Digits()).state_dict())
    with pytest.raises(InputError, match=LEAK):
        scoring(continued, Digits()).val_dataloader()


class Shades(ClassificationData):
    def __init__(self, test):
        super().__init__()
        self.shades = ([0, 1, 2], [3, 4], test)

    def load(self):
        parts = (torch.tensor(shades, dtype=torch.uint8) for shades in self.shades)
        return Splits(*(TensorImages(x.view(-1, 1, 1, 1), x % 2) for x in parts), ("even", "odd"))


def test_a_data_set_may_repeat_its_own_images_and_no_others():
    assert len(scoring(Shades([2, 5]), Shades([2, 5])).test_dataloader())
    for learnt in (1, 3):
        with pytest.raises(InputError, match=LEAK):
            scoring(Shades([2, 5]), Shades([learnt, 5])).test_dataloader()


class Reversed(Digits):
    def load(self):
        splits = super().load()
        return Splits(splits.test, splits.val, splits.train, splits.classes)


def test_another_data_class_cannot_test_on_the_training_images(tmp_path, capsys):
    fit(tmp_path, *QUICK)
    assert LEAK in refusal(capsys, "test", f"--run={tmp_path}", f"--data={__name__}.Reversed")
