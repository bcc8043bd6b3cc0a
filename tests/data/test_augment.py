from collections import Counter

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from rankpool.cli import main
from rankpool.data import ClassificationData, Digits, Omniglot, Splits, TensorImages, augment
from rankpool.errors import InputError
from rankpool.runs.building import create_data
from tests.data.test_batches import Numbered, attach
from tests.helpers import QUICK, assert_same_run, fit, resolved
from tests.probes import CODE, STOP, WATCH
from tests.runs.test_resume import crash

RECIPE = {"mixup": 0.4, "cutmix": 1.0, "erase": 0.5, "transform": v2.RandAugment()}
PARTS = [{name: value} for name, value in RECIPE.items()]


class Given(ClassificationData):
    def __init__(self, pixels, **kwargs):
        super().__init__(**kwargs)
        self.images = TensorImages(
            pixels, torch.arange(len(pixels)) % 2, pixels.is_floating_point()
        )

    def load(self):
        return Splits(self.images, self.images, self.images, ("even", "odd"))


def noise(*shape):
    return torch.randint(1, 256, shape, generator=torch.Generator().manual_seed(0)).byte()


def mix(images, labels, mixup, cutmix, batch_size):
    mixer = augment.Mixer(mixup, cutmix, int(labels.max()) + 1, np.random.default_rng(0))
    batches = mixer(images.split(batch_size), labels.split(batch_size))
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def epoch(data, split="train"):
    return [torch.cat(parts) for parts in zip(*data.loader(split), strict=True)]


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.5, 0), (0, 1.0), (0.5, 1.0), (1e-4, 0)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_mixed_label_is_the_share_of_each_class_in_the_image(mixup, cutmix, layout):
    labels = torch.randint(3, (59,), generator=torch.Generator().manual_seed(0))
    images = torch.eye(3)[labels][..., None, None].expand(-1, -1, 9, 14)  # a colour for each class
    images = images.contiguous(memory_format=layout)
    mixed, shares = mix(images, labels, mixup, cutmix, batch_size=3)
    torch.testing.assert_close(mixed.mean((2, 3)), shares)
    torch.testing.assert_close(shares.sum(1), torch.ones(59))
    assert not torch.equal(mixed, images)
    assert mixed.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("mixup", "cutmix", "cut"), [(2, 0, 0), (0, 2, 1), (2, 2, 0.5)])
def test_each_image_draws_its_own_kind_and_share(mixup, cutmix, cut):
    labels = torch.arange(2000) % 2
    images = labels.float().view(-1, 1, 1, 1).expand(-1, 1, 16, 16)
    mixed, shares = mix(images, labels, mixup, cutmix, batch_size=48)
    is_cut = (mixed == mixed.round()).flatten(1).all(1)
    assert is_cut.float().mean() == pytest.approx(cut, abs=0.04)
    if mixup:  # Beta(2, 2) has a variance of 1/20
        assert shares[~is_cut, 0].var() == pytest.approx(0.05, rel=0.1)
    if cutmix:
        assert len(mixed[is_cut].unique(dim=0)) > 0.5 * is_cut.sum()


def test_erasing_clears_one_box_in_its_share_of_the_images():
    result = augment.erase(torch.full((1000, 3, 20, 30), 0.7), 0.25, np.random.default_rng(0))
    assert result.unique().tolist() == [0, torch.tensor(0.7).item()]
    holes = (result == 0).all(1)
    assert torch.equal(holes, holes.any(2)[:, :, None] & holes.any(1)[:, None])
    areas = holes.float().mean((1, 2))
    assert (areas > 0).float().mean() == pytest.approx(0.25, abs=0.04)
    assert areas[areas > 0].mean() == pytest.approx((0.02 + 0.33) / 2, abs=0.02)
    assert holes.any(0).all()  # boxes reach every edge


@pytest.mark.parametrize("options", PARTS, ids=RECIPE)
def test_draws_depend_on_the_seed_epoch_and_rank_alone(options):
    def drawn(seed=0, **place):
        data = Given(noise(2, 8, 8, 3).repeat(8, 1, 1, 1), training_seed=seed, **options)
        data._training_order = torch.arange  # so that only the augmentation can differ
        before = torch.manual_seed(torch.seed()).get_state()
        images, _ = epoch(attach(data, world_size=2, **place))
        assert torch.equal(torch.get_rng_state(), before)
        return images

    assert torch.equal(drawn(), drawn())
    for other in (drawn(seed=1), drawn(epoch=1), drawn(rank=1)):
        assert not torch.equal(drawn(), other)


def test_a_recipe_leaves_evaluation_and_the_other_draws_as_they_were():
    def data(**options):
        return attach(Digits(crop_padding=1, flip=True, noise=0.1, training_seed=0, **options))

    plain = data()
    for split in ("val", "test"):
        torch.testing.assert_close(epoch(data(**RECIPE), split), epoch(plain, split))
    erased, whole = epoch(data(erase=1, transform=v2.Identity()))[0], epoch(plain)[0]
    assert torch.equal(erased, whole * (erased != 0))
    assert (erased == 0).flatten(1).any(1).all()


def test_a_transform_draws_for_each_image():
    pixels = noise(2, 8, 8, 3).repeat(32, 1, 1, 1)
    images, _ = epoch(attach(Given(pixels, transform="RandomResizedCrop")))
    assert len(images.unique(dim=0)) > 32


def test_grouped_rand_augment_has_torchvisions_outcomes_and_odds():
    def outcomes(images):
        return Counter(image.numpy().tobytes() for image in images)

    transform, pixels = v2.RandAugment(1, 15, fill=7), noise(2, 12, 10, 3) // 2 + 60
    data = attach(Given(pixels))
    each = augment.EachImage(transform, data.images, data.spec)
    ours = outcomes(each(pixels.repeat(1500, 1, 1, 1), seed=0)[::2].permute(0, 3, 1, 2))
    torch.manual_seed(0)
    theirs = outcomes(transform(pixels[0].permute(2, 0, 1)) for _ in range(1500))
    assert ours.keys() == theirs.keys()
    assert max(abs(ours[key] - theirs[key]) for key in ours) < 45  # of 54 or 107 expected


def test_deep_pixels_keep_their_range_through_a_transform():
    pixels = noise(8, 6, 6, 1) * 40.0 - 3000
    data = attach(Given(pixels))
    inverted = augment.EachImage(v2.RandomInvert(1), data.images, data.spec)(pixels, seed=0)
    torch.testing.assert_close(inverted, pixels.min() + pixels.max() - pixels, atol=0.01, rtol=0)


def test_episodes_are_transformed_and_erased(data_root):
    def images(**options):
        sizes = {"split_sizes": (8, 5, 5), "n_way": 4, "batch_size": 2, "train_batches": 1}
        data = attach(Omniglot(root=data_root, training_seed=0, **sizes, **options))
        return next(iter(data.loader("train"))).images

    assert torch.equal(images(transform=v2.RandomVerticalFlip(1)), images().flip(2))
    assert (images(erase=1) == 0).flatten(1).any(1).all()


@pytest.mark.parametrize(
    "flags",
    [
        ["=RandomResizedCrop", ".scale=[0.5,1]"],
        ["=[AutoAugment,RandomCrop]", ".padding=2"],
        ["=RandomApply", ".transforms=[RandomResizedCrop]", ".p=0.9"],
    ],
    ids=str,
)
def test_transforms_by_name_are_saved_whole(flags):
    flags = [f"--data.transform{flag}" for flag in flags]
    again = resolved(f"--data={resolved(*flags).data}")
    assert again.data == resolved(*flags).data
    ours, plain = (next(iter(attach(create_data(c)).loader("train"))) for c in (again, resolved()))
    assert ours.images.shape == plain.images.shape
    assert not torch.equal(ours.images, plain.images)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.transform=randaugment", "Did you mean RandAugment"),
        ("--data.transform=Sparkle", "Choose from: .*RandAugment"),
        ("--data.transform=RandomResizedCrop --data.transform.size=6", r"into \(6, 6, 1\)"),
        ("--data.transform=RGB", r"into \(8, 8, 3\)"),
        ("--data.transform=RandomZoomOut", "cannot take these images"),
        ("--data.transform=ConvertImageDtype", "Leave out conversion"),
        ("--data.transform=AutoAugment --data.transform.policy=x", "one of imagenet, cifar10"),
        ("--data.erase=1.5", "data.erase must be at most 1"),
        ("--data.cutmix=-1", "data.cutmix must be at least 0"),
        ("--data.mixup=1 --data.batch_size=1", "batch_size of 2 or more"),
        ("--config=omniglot --data.mixup=1", "data.mixup is not a setting of Omniglot"),
    ],
)
def test_what_cannot_work_is_refused_at_set_up(flags, message):
    with pytest.raises(InputError, match=message):
        attach(create_data(resolved(*flags.split())))


def test_a_recipe_resumes_exactly_and_gives_every_pooling_the_same_batches(tmp_path, monkeypatch):
    monkeypatch.setenv("WATCH_FOLDER", str(tmp_path))
    flags = [*QUICK, STOP, WATCH, "--data.transform=[RandomResizedCrop,RandAugment]"]
    flags += ["--data.mixup=0.4", "--data.cutmix=1", "--data.erase=0.5", "--data.val_fraction=0.8"]
    seen = []
    for pool in ("avg", "stochastic"):  # the second draws from the global generator
        fit(tmp_path / pool, *flags, f"--model.pool={pool}")
        seen.append(torch.load(tmp_path / "rank0.pt")["images"])
    torch.testing.assert_close(*seen, rtol=0, atol=0)
    crash(tmp_path / "run", [*flags, "--model.pool=stochastic"], 2, monkeypatch)
    main(["fit", *CODE, f"--resume={tmp_path / 'run'}"])
    assert_same_run(tmp_path / "run", tmp_path / "stochastic")


@pytest.mark.gpu
def test_a_recipe_never_waits_for_the_gpu():
    data = attach(Numbered(batch_size=8, flip=True, **RECIPE), device="cuda")
    list(data.loader("train"))  # the first epoch copies the normalisation
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = list(data.loader("train"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(batch.images.is_cuda and batch.labels.is_cuda for batch in batches)
