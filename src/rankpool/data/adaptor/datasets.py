"""The user's own Datasets, and those that torchvision downloads."""

import pkgutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeAlias

from torch.utils.data import Dataset

from rankpool.classes import ClassConfig, build, is_class_config
from rankpool.data.adaptor.base import AdaptedData
from rankpool.data.download import one_process
from rankpool.data.splits import Split
from rankpool.signatures import keywords

# A class's settings stay data until the Dataset is needed, since building it may download it.
Source: TypeAlias = Dataset | ClassConfig


class TorchDatasets(AdaptedData):
    """Any map-style Datasets whose items are an image and a label.

    Args:
        train: A Dataset, or its `class_path` and arguments. Its `root` is by default the data's.
        val: By default `val_fraction` of `train`.
        test: By default `test_fraction` of `train`.
    """

    def __init__(
        self, train: Source, val: Source | None = None, test: Source | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.sources: dict[Split, Any] = {"train": train, "val": val, "test": test}

    def datasets(self) -> dict[Split, Any]:
        return {
            split: build_dataset(source, self.root) if is_class_config(source) else source
            for split, source in self.sources.items()
            if source is not None
        }


def build_dataset(config: ClassConfig, root: Path) -> Any:
    """Of the ranks and runs that start together, one downloads while the others wait."""
    kind, settings = pkgutil.resolve_name(config["class_path"]), config.get("init_args", {})
    supplied = {"root": str(root)} if "root" in keywords(kind).keys() - settings.keys() else {}
    with ExitStack() as stack:
        if settings.get("download"):
            with suppress(OSError):  # nothing can be downloaded into a read-only folder
                folder = Path(settings.get("root") or root).expanduser()
                stack.enter_context(one_process(folder / kind.__name__))
        return build(config, **supplied)
