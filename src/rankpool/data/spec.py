"""What a network needs to know about its data."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class DataSpec:
    """Image shape, normalisation and class names. Every checkpoint holds a copy.

    Attributes:
        mean: Of each channel in the training split, for pixels scaled to 0..1.
        std: Likewise.
        classes: The name of each label. Few-shot data names the places in an episode.
    """

    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classes: tuple[str, ...]

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one input to the network."""
        return self.channels, self.height, self.width

    def normalize(self, pixels: Tensor) -> Tensor:
        """Turn bytes (N, H, W, C) into the network's input: (N, C, H, W), channels last."""
        images = pixels.float().contiguous()
        # Python numbers need no copy to the device, which would wait for the GPU.
        for channel, mean, std in zip(images.unbind(-1), self.mean, self.std, strict=True):
            channel.sub_(255 * mean).mul_(1 / (255 * std))
        return images.permute(0, 3, 1, 2)
