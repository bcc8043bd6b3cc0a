"""Image files as pixels of one shape, the same way for training and for prediction."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from rankpool.data.framing import Resize, scale_between, scaled
from rankpool.data.images import pixel_digest

MAX_PIXELS = 100_000_000
# Not all of Pillow's: it hands some formats, such as EPS, to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")

Source = str | Path | BinaryIO
Shape = tuple[int, int, int]


def decode_image(
    source: Source,
    height: int,
    width: int,
    channels: int,
    deep: bool = False,
    resize: Resize = "stretch",
) -> np.ndarray:
    """Return an image upright, on white, and scaled to bytes (height, width, channels).

    Args:
        deep: Give an image of more than 8 bits as float32, in the units of bytes.

    Raises:
        ValueError: With the reason, if the file is damaged, of another kind, or too large.
    """
    with _opened(source) as image:
        # A JPEG decodes several times faster at a fraction of its size.
        image.draft(None, (2 * max(height, width),) * 2)
        return _scaled(_upright(image, source, deep), (height, width, channels), resize)


def convert_image(
    image: Image.Image | np.ndarray, shape: Shape, deep: bool, resize: Resize
) -> np.ndarray:
    """Like `decode_image`, for a PIL image or an array (H, W, C), which stays as it is."""
    if isinstance(image, np.ndarray):
        if image.dtype == np.uint8 and image.shape[2] == 4 != shape[2]:
            return convert_image(Image.fromarray(image), shape, deep, resize)
        if not image.size or not (
            image.shape[2] == shape[2] or {image.shape[2], shape[2]} == {1, 3}
        ):
            raise ValueError(f"its shape is {image.shape}, and the run takes {shape[2]} channel(s)")
        if image.dtype.kind == "f" or image.dtype == np.uint16:
            image = _in_byte_units(image, 1 if image.dtype.kind == "f" else 2**16 - 1, deep)
        elif image.dtype != np.uint8:
            raise ValueError(f"{image.dtype} has no known scale: give uint8, uint16 or floats")
        return _scaled(image, shape, resize)
    return _scaled(_upright(image.copy(), None, deep), shape, resize)


def decode_and_identify(
    source: Source,
    height: int,
    width: int,
    channels: int,
    deep: bool = False,
    resize: Resize = "stretch",
) -> tuple[np.ndarray, int]:
    """Also return a digest of the pixels at full size, which no tag or file format changes."""
    with _opened(source) as image:
        pixels = _upright(image, source, deep=True)
        digest = pixel_digest(_plainest(pixels))
        if not isinstance(image, JpegImageFile) and (deep or pixels.dtype == np.uint8):
            return _scaled(pixels, (height, width, channels), resize), digest
    return decode_image(source, height, width, channels, deep, resize), digest


def upright_size(source: Source) -> tuple[int, int]:
    """An image's height and width, from its header."""
    with _opened(source) as image:
        # Pillow reports a TIFF's size upright, and keeps its tags outside "exif".
        turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return image.size if turned else (image.height, image.width)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Turn pixels (..., 1) or (..., 3) into grey or RGB."""
    if pixels.shape[-1] == channels:
        return pixels
    if channels == 3:
        return pixels.repeat(3, -1)
    if pixels.dtype != np.uint8:  # Pillow's weights, in a form that leaves grey as it is
        red, green, blue = np.split(pixels, 3, -1)
        return green + 0.299 * (red - green) + 0.114 * (blue - green)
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
        raise ValueError("it is not a JPEG, PNG, WebP, AVIF, BMP, TIFF, GIF or PPM image") from None
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own types
        raise ValueError(getattr(error, "strerror", None) or str(error)) from error


def _upright(image: Image.Image, source: Source | None, deep: bool) -> np.ndarray:
    """Pixels (H, W, 1 or 3) at full size."""
    low_tiles = _low_byte_tiles(image) if deep and source else []
    # A TIFF says whether its fourth band is alpha. It may as well be infrared.
    is_alpha = image.format != "TIFF" or image.mode != "RGBA" or _declares_alpha(image)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255
        return _in_byte_units(np.asarray(image), 1 if image.mode == "F" else 2**16 - 1, deep)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        *colours, (_, most_opaque) = image.getextrema()  # type: ignore[misc]
        # Nobody stores a picture to hide all of it, so such a band is padding.
        is_alpha &= bool(most_opaque) or all(low == high for low, high in colours)  # type: ignore[misc]
    is_alpha &= image.mode == "RGBA"
    if source and low_tiles:
        with Image.open(source, formats=FORMATS) as low:
            low.tile = low_tiles
            ImageOps.exif_transpose(low, in_place=True)
            values = np.asarray(image)[..., :3] * np.float32(256) + np.asarray(low)[..., :3]
        if is_alpha:
            values += (2**16 - 1 - values) * (1 - np.asarray(image)[..., 3:] / np.float32(255))
        return _in_byte_units(values, 2**16 - 1, deep)
    if is_alpha:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.atleast_3d(np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB")))


def _declares_alpha(tiff: Any) -> bool:
    return any(tiff.tag_v2.get(ExifTags.Base.ExtraSamples, ())[:1])


def _low_byte_tiles(image: Any) -> list[Any]:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    tiles = []
    for tile in image.tile:
        layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if not re.fullmatch("RGB[AX]?;16[BLN]", str(layout)):
            return []
        layout = layout[:-1] + other[layout[-1]]
        tiles.append(tile._replace(args=(layout, *rest) if rest else layout))
    return tiles


def _in_byte_units(values: np.ndarray, top: int, deep: bool) -> np.ndarray:
    scaled = np.atleast_3d(values * np.float32(255 / top))
    if not np.isfinite(scaled).all():
        raise ValueError("some of its values are not finite")
    if deep:
        return scaled.astype(np.float32)
    if not 0 <= values.min() <= values.max() <= top:
        raise ValueError(f"its values are not within 0 to {top}, so their scale is unknown")
    return scaled.round().astype(np.uint8)


def _plainest(pixels: np.ndarray) -> np.ndarray:
    """The same pixels as grey, and as bytes, where that loses nothing."""
    if all(np.array_equal(pixels[..., 0], pixels[..., c]) for c in range(1, pixels.shape[2])):
        pixels = pixels[..., :1]
    if pixels.dtype != np.uint8:
        whole = pixels.clip(0, 255).round()
        if np.allclose(pixels, whole, rtol=1e-6, atol=0):
            return whole.astype(np.uint8)
    return pixels


def _scaled(pixels: np.ndarray, shape: Shape, resize: Resize) -> np.ndarray:
    (rows, columns), (height, width, channels) = pixels.shape[:2], shape
    inner, box = (height, width), None
    factor = scale_between((rows, columns), inner, resize)
    if resize == "pad":
        inner = scaled((rows, columns), factor)
    elif resize == "crop":
        top, left = max(0, rows - height / factor) / 2, max(0, columns - width / factor) / 2
        box = (left, top, columns - left, rows - top)
    # Pillow has no colour mode for floats.
    is_rgb = pixels.dtype == np.uint8 and pixels.shape[2] == 3
    parts = [
        Image.fromarray(part).resize(inner[::-1], Image.Resampling.LANCZOS, box, reducing_gap=3.0)
        for part in ([pixels] if is_rgb else np.moveaxis(pixels, 2, 0))
    ]
    pixels = np.dstack([np.asarray(part) for part in parts])
    if inner != (height, width):
        black = 0 if pixels.dtype == np.uint8 else pixels.min()  # deep images have any range
        bars = [(gap // 2, gap - gap // 2) for gap in (height - inner[0], width - inner[1], 0)]
        pixels = np.pad(pixels, bars, constant_values=black)
    return with_channels(pixels, channels)
