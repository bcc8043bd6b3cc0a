from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from rankpool.data import (
    ClassificationData,
    Digits,
    Splits,
    TensorImages,
    augment,
    stratified_split,
)
from rankpool.errors import InputError


class Numbered(ClassificationData):
    """Every pixel of image i is i. The other splits are white."""

    def __init__(self, count=50, **kwargs):
        super().__init__(**kwargs)
        self.count = count

    def load(self):
        numbers = torch.arange(self.count)
        pixels = numbers.byte().view(-1, 1, 1, 1).expand(-1, 4, 4, 3).contiguous()
        white = TensorImages(torch.full((7, 4, 4, 3), 255, dtype=torch.uint8), numbers[:7] % 2)
        return Splits(TensorImages(pixels, numbers % 2), white, white, ("even", "odd"))


def attach(data, epoch=0, rank=0, world_size=1, device="cpu"):
    strategy = SimpleNamespace(root_device=torch.device(device))
    data.trainer = SimpleNamespace(
        overfit_batches=0,
        lightning_module=None,
        strategy=strategy,
        current_epoch=epoch,
        global_rank=rank,
        world_size=world_size,
    )
    data.setup()
    return data


def order(data, split="train"):
    corners = torch.cat([batch.images[:, 0, 0, 0] for batch in data.loader(split)])
    return (255 * (corners * data.spec.std[0] + data.spec.mean[0])).round().long().tolist()


def test_an_epoch_shows_each_image_once_with_its_label(monkeypatch):
    monkeypatch.setattr("rankpool.data.base.CPU_CHUNK", 1000)  # several chunks
    data = attach(Numbered(batch_size=8))
    batches = list(data.loader("train"))
    assert len(batches) == len(data.loader("train")) == 7
    assert sorted(order(data)) == list(range(50))
    assert torch.equal(
        torch.cat([batch.labels for batch in batches]), torch.tensor(order(data)) % 2
    )
    assert batches[0].images.is_contiguous(memory_format=torch.channels_last)


def test_normalisation_comes_from_the_training_split_alone():
    images = torch.cat([batch.images for batch in attach(Numbered()).loader("train")])
    assert (images.mean(), images.std(correction=0)) == pytest.approx((0, 1), abs=1e-5)


def test_order_depends_on_the_seed_and_the_epoch_only():
    def drawn(seed, epoch):
        torch.manual_seed(seed)
        data = attach(Numbered(), epoch)
        torch.seed()
        return order(data)

    assert drawn(0, 1) == drawn(0, 1)
    assert drawn(0, 0) != drawn(0, 1) != drawn(1, 1)


@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_ranks_divide_the_data(world_size):
    ranks = [attach(Numbered(batch_size=5), 0, rank, world_size) for rank in range(world_size)]
    training = [order(data) for data in ranks]
    assert len({len(part) for part in training}) == 1
    assert len({index for part in training for index in part}) == world_size * len(training[0])
    for data in ranks:
        data.splits.test = data.splits.train.subset(torch.arange(7))
    assert sorted(index for data in ranks for index in order(data, "test")) == list(range(7))


def test_more_devices_than_evaluation_samples_is_refused():
    with pytest.raises(InputError, match="7 samples for 8 devices"):
        attach(Numbered(), world_size=8).loader("val")


def test_no_training_batch_holds_a_single_image():
    sizes = [len(batch.labels) for batch in attach(Numbered(batch_size=7)).loader("train")]
    assert sizes == [7] * 7


def test_splits_are_disjoint_and_ignore_the_training_seed():
    splits = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        splits.append(Digits().load())
    assert torch.equal(splits[0].val.pixels, splits[1].val.pixels)
    parts = [getattr(splits[0], name).pixels.flatten(1) for name in ("train", "val", "test")]
    assert len(torch.cat(parts).unique(dim=0)) == sum(map(len, parts)) == 1797


def test_stratified_split_keeps_rare_classes_in_training():
    labels = torch.tensor([0] * 40 + [1] * 2 + [3])
    images = TensorImages(torch.zeros(43, 1, 1, 1, dtype=torch.uint8), labels)
    kept, held = stratified_split(images, 0.1, seed=0)
    assert kept.labels.bincount().tolist() == [36, 1, 0, 1]
    assert held.labels.bincount().tolist() == [4, 1]


def test_evaluation_is_not_augmented():
    options = {"crop_padding": 2, "flip": True, "quarter_turns": True, "noise": 1.0}
    plain, augmented = attach(Digits()), attach(Digits(**options))
    for split, same in {"val": True, "test": True, "train": False}.items():
        ours, theirs = (next(iter(data.loader(split))).images for data in (plain, augmented))
        assert torch.equal(ours, theirs) == same


@pytest.mark.parametrize(
    ("apply", "candidates"),
    [
        (
            lambda pixels, rng: augment.random_crop(pixels, 1, rng),
            lambda image: [
                F.pad(image, (0, 0, 1, 1, 1, 1))[top : top + 5, left : left + 5]
                for top in range(3)
                for left in range(3)
            ],
        ),
        (augment.random_flip, lambda image: [image, image.flip(1)]),
        (augment.random_turn, lambda image: [image.rot90(turns) for turns in range(4)]),
    ],
    ids=["crop", "flip", "turn"],
)
def test_each_image_gets_its_own_version(apply, candidates):
    rng = torch.Generator().manual_seed(0)
    pixels = torch.randint(1, 256, (80, 5, 5, 3), generator=rng, dtype=torch.uint8)
    chosen = {
        [torch.equal(result, option) for option in candidates(image)].index(True)
        for image, result in zip(pixels, apply(pixels, rng), strict=True)
    }
    assert len(chosen) == len(candidates(pixels[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0.4, 0], ids=["on the device", "streamed"])
def test_gpu_batches_equal_the_cpus(share, monkeypatch):
    monkeypatch.setattr("rankpool.data.images.DEVICE_MEMORY_SHARE", share)
    on_cpu, on_gpu = attach(Numbered()), attach(Numbered(), device="cuda")
    actual, expected = list(on_gpu.loader("train")), list(on_cpu.loader("train"))
    torch.testing.assert_close(actual, expected, check_device=False)
    assert on_gpu.splits.train.pixels.is_cuda == bool(share)
