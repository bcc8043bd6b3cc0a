"""Image files as bytes of one shape, the same way for training and for prediction."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 100_000_000
# Not all of Pillow's: it hands some formats, such as EPS, to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF")

Source = str | Path | BinaryIO


def decode_image(source: Source, height: int, width: int, channels: int) -> np.ndarray:
    """Return an image upright, on white, and scaled to bytes (height, width, channels).

    Raises:
        ValueError: With the reason, if the file is damaged, of another kind, or too large.
    """
    with _opened(source) as image:
        # A JPEG decodes several times faster at a fraction of its size.
        image.draft(None, (2 * max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        scaled = _grey_or_rgb(image).resize(
            (width, height), Image.Resampling.LANCZOS, reducing_gap=3.0
        )
    return with_channels(np.asarray(scaled).reshape(height, width, -1), channels)


def upright_size(source: Source) -> tuple[int, int]:
    """An image's height and width, from its header."""
    with _opened(source) as image:
        # Pillow reports a TIFF's size upright, and keeps its tags outside "exif".
        turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return image.size if turned else (image.height, image.width)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Turn bytes (..., 1) or (..., 3) into grey or RGB."""
    if pixels.shape[-1] == channels:
        return pixels
    if channels == 3:
        return pixels.repeat(3, -1)
    grey = Image.fromarray(pixels.reshape(-1, *pixels.shape[-2:])).convert("L")
    return np.array(grey).reshape(*pixels.shape[:-1], 1)


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    too_large = f"it has more than {MAX_PIXELS:,} pixels"
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except UnidentifiedImageError:
        raise ValueError("it is not a JPEG, PNG, WebP, BMP, TIFF, GIF or PPM image") from None
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own types
        raise ValueError(getattr(error, "strerror", None) or str(error)) from error


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255
        values, top = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its values are not within 0 to {top}, so their scale is unknown")
        return Image.fromarray((values * np.float32(255 / top)).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode in ("L", "RGB"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")
