"""Independent random streams from one seed."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """Return the seed of one stream, such as the data order of one epoch.

    A stream depends on nothing that was drawn before it. That makes resuming exact, and gives
    two poolings on one seed the same data and the same initial weights elsewhere.
    """
    entropy = [seed, zlib.crc32(purpose.encode()), len(counters), *counters]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def derive_generator(
    seed: int, purpose: str, *counters: int, device: torch.device | str = "cpu"
) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, purpose, *counters))


@contextmanager
def torch_random(seed: int) -> Iterator[None]:
    """Seed torch's global CPU generator, and put it back after."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
