"""What a network is built for: its data, and the pooling that a run has chosen."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from rankpool.errors import InputError
from rankpool.pooling import accepts_option, create_pool, is_global
from rankpool.seeding import derive_seed, torch_random

# As the pool's name, this leaves a network the pooling that it is usually built with.
ORIGINAL = "original"


@dataclass
class PoolFactory:
    """Makes a network's pooling layers.

    A global method as `name` replaces only the network's last pool, and the network keeps its
    usual downsampling before that.

    Attributes:
        global_name: The pool at the end of a network that has one. By default `global_awp`
            goes with `awp`, and `global_avg` with everything else.
    """

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    global_name: str | None = None
    global_options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    made: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.name == ORIGINAL and self.options:
            raise InputError(f"pool={ORIGINAL} takes no pool_options")
        if self.name != ORIGINAL and is_global(self.name):
            if self.global_name not in (None, self.name):
                raise InputError(f"pool={self.name} contradicts global_pool={self.global_name}")
            self.global_name, self.global_options = self.name, self.options | self.global_options
        elif self.global_name is not None and not is_global(self.global_name):
            raise InputError(f"global_pool must be a global method, not {self.global_name!r}")

    @property
    def keeps_windows(self) -> bool:
        return self.name == ORIGINAL or is_global(self.name)

    def window_name(self, usual: str) -> str:
        """The method that downsamples, in a network that is usually built with `usual`."""
        return usual if self.keeps_windows else self.name

    def halving(self, channels: int) -> nn.Module:
        """A 2x2, stride-2 pool."""
        options = {} if self.keeps_windows else self.options
        return self._create(self.window_name("max"), channels, options)

    def final_method(self) -> tuple[str | None, dict[str, Any]]:
        """The global pool and its options; no name if the network is to keep its own."""
        name, options = self.global_name, self.global_options
        if name is None and self.name == "awp":
            # Freezing or sharing is meant for every AWP layer; a start fits one size only.
            inherited = {key: value for key, value in self.options.items() if key != "init"}
            name, options = "global_awp", inherited | options
        return name, options

    def final(self, channels: int, size: tuple[int, int]) -> nn.Module:
        """A global pool, for a map of this size."""
        name, options = self.final_method()
        name = name or "global_avg"
        if accepts_option(name, "size"):
            options = {"size": size} | options
        return self._create(name, channels, options)

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """Draw a pool's start apart, so that other layers start the same whatever the pooling."""
        self.made += 1
        with torch_random(derive_seed(self.seed, "pool", self.made)):
            yield

    def _create(self, name: str, channels: int, options: dict[str, Any]) -> nn.Module:
        with self.own_stream():
            return create_pool(name, channels=channels, **options)


@dataclass(frozen=True)
class Blueprint:
    """The data and the pooling that a network is built for.

    Attributes:
        outputs: The number of classes, or None for an encoder that returns embeddings (N, D).
        restoring: A checkpoint will overwrite the weights, so none need downloading.
    """

    channels: int
    size: tuple[int, int]
    outputs: int | None
    pools: PoolFactory
    restoring: bool = False
