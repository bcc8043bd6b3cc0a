"""The images that a published model was trained to take."""

from typing import Any, NamedTuple

from rankpool.networks.external import import_timm, torchvision_weights


class PretrainedInput(NamedTuple):
    """What a model's config says of its input.

    Attributes:
        crop_fraction: The central share of each side that the model is evaluated on.
        mean: Of red, green and blue, for pixels scaled to 0..1.
    """

    name: str
    size: tuple[int, int]
    crop_fraction: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


def pretrained_input(network: Any, options: dict[str, Any]) -> PretrainedInput | None:
    """From the config of a pretrained timm or torchvision model. Nothing is downloaded."""
    if not isinstance(network, str) or options.get("pretrained") is not True:
        return None
    library, _, name = network.partition("/")
    if library == "torchvision":
        steps = torchvision_weights(name).transforms()
        (side,), (scaled,) = steps.crop_size, steps.resize_size
        fraction = min(1.0, side / scaled)
        return PretrainedInput(network, (side, side), fraction, (*steps.mean,), (*steps.std,))
    if library != "timm":
        return None
    config = import_timm(name).get_pretrained_cfg(name).to_dict()
    config |= options.get("pretrained_cfg_overlay") or {}
    size = options.get("img_size") or config["input_size"][1:]
    height, width = (size, size) if isinstance(size, int) else size
    fraction = min(1.0, config["crop_pct"])
    return PretrainedInput(
        network, (height, width), fraction, (*config["mean"],), (*config["std"],)
    )
