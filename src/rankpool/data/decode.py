"""Image files as bytes of one shape, the same way for training and for prediction."""

from pathlib import Path

import numpy as np
from PIL import Image


def decode_image(path: Path, height: int, width: int, channels: int) -> np.ndarray:
    """Return an image as bytes (height, width, channels)."""
    with Image.open(path) as image:
        converted = image.convert("L" if channels == 1 else "RGB")
    resized = converted.resize((width, height), Image.Resampling.LANCZOS)
    return np.asarray(resized).reshape(height, width, channels)
