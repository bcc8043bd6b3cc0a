"""What a run was made from, besides its config. Only runs that agree on it are mixed."""

import json
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rankpool.errors import InputError
from rankpool.files import write_json

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


@dataclass
class Identity:
    """What `made_from.json` holds.

    Attributes:
        options: The defaults of the pooling methods and the network.
        data: A fingerprint of each split's pixels and labels, or None if it cannot be taken.
        code: For each part of the package, and each module of the user's, the digests of the
            versions that have trained the run. The last is the latest.
    """

    options: dict[str, Any]
    data: dict[str, str | None]
    code: dict[str, list[str]]

    @classmethod
    def read(cls, path: Path) -> "Identity | None":
        """Runs of format 1 have none."""
        try:
            return cls(**json.loads(path.read_bytes())) if path.exists() else None
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))

    def changes(self, now: "Identity") -> list[str]:
        """What differs in the options and the data, in words."""
        return [
            f"the default of {key} was {value} and is now {now.options[key]}"
            for key, value in self.options.items()
            if now.options.get(key, value) != value
        ] + [
            f"the {name} images or labels have changed"
            for split, name in SPLIT_NAMES.items()
            if self.data.get(split) != now.data.get(split)
        ]

    def after(self, earlier: "Identity | None") -> "Identity":
        """With the code that has trained the run so far."""
        return Identity(self.options, self.data, versions([earlier, self] if earlier else [self]))


def versions(identities: Iterable[Identity]) -> dict[str, list[str]]:
    found: dict[str, dict[str, None]] = {}
    for identity in identities:
        for name, digests in identity.code.items():
            found.setdefault(name, {}).update(dict.fromkeys(digests))
    return {name: list(digests) for name, digests in found.items()}


def edited_code(identities: Iterable[Identity], accepted: Collection[str] = ()) -> list[str]:
    """The names of the code that has several versions, unless all of those are `accepted`."""
    several = {name: own for name, own in versions(identities).items() if len(own) > 1}
    return sorted(name for name, digests in several.items() if set(digests) - set(accepted))
