import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from rankpool.data.decode import decode_and_identify, decode_image, upright_size, with_channels
from tests.image_folders import picture

COLOUR = picture("cat", 0, (12, 20))
GREY = picture("cat", 0, (12, 20), channels=1)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    file.seek(0)
    return file


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "PNG"), ("RGBA", "PNG"), ("RGB", "WEBP"), ("RGB", "BMP"), ("CMYK", "TIFF")],
)
def test_colour_is_the_same_in_every_lossless_form(mode, kind):
    pixels = decode_image(saved(COLOUR.convert(mode), kind, lossless=True), 12, 20, 3)
    np.testing.assert_array_equal(pixels, COLOUR)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("image", "kind"),
    [
        *((GREY.convert(mode), "PNG") for mode in ("LA", "P", "RGB")),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG"),
        (Image.fromarray((np.asarray(GREY).astype(np.uint16) * 257).astype(">u2")), "TIFF"),
        (Image.fromarray(np.asarray(GREY).astype(np.int32) * 257), "TIFF"),
        (Image.fromarray(np.asarray(GREY).astype(np.float32) / 255), "TIFF"),
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_grey_is_the_same_at_every_depth(image, kind, channels):
    expected = decode_image(saved(GREY), 7, 9, 1).repeat(channels, -1)
    np.testing.assert_array_equal(decode_image(saved(image, kind), 7, 9, channels), expected)


def test_a_cmyk_jpeg_is_not_inverted():
    image = Image.new("RGB", (64, 64), (200, 30, 90)).convert("CMYK")
    pixels = decode_image(saved(image, "JPEG"), 4, 4, 3)
    np.testing.assert_allclose(pixels[0, 0].astype(int), (200, 30, 90), atol=2)


def test_a_drawing_on_transparent_black_lands_on_white():
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((1, 0), (0, 0, 0, 255))
    assert decode_image(saved(image), 1, 2, 1).flatten().tolist() == [255, 0]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_exif_rotation_is_undone(kind):
    upright = Image.new("L", (32, 16))
    upright.paste(255, (0, 0, 8, 8))
    exif = Image.Exif()
    exif[0x0112] = 6
    file = saved(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, lossless=True)
    assert upright_size(file) == (16, 32)
    np.testing.assert_allclose(decode_image(file, 16, 32, 1)[..., 0].astype(int), upright, atol=2)


@pytest.mark.parametrize("turns", [0, 1])
def test_a_crop_keeps_the_middle_and_padding_keeps_everything(turns):
    pixels = np.rot90(np.asarray(COLOUR), turns)
    file = saved(Image.fromarray(pixels))
    cropped = np.rot90(decode_image(file, 12, 12, 3, resize="crop"), -turns)
    np.testing.assert_array_equal(cropped, np.asarray(COLOUR)[:, 4:16])
    padded = np.rot90(decode_image(file, 20, 20, 3, resize="pad"), -turns)
    np.testing.assert_array_equal(padded, np.pad(COLOUR, [(4, 4), (0, 0), (0, 0)]))


def test_many_images_turn_grey_as_one_does():
    grey = with_channels(np.stack([COLOUR, COLOUR]), 1)
    np.testing.assert_array_equal(grey[1], decode_image(saved(COLOUR), 12, 20, 1))


def digest(file):
    return decode_and_identify(file, 4, 4, 3, deep=True)[1]


def test_images_are_the_same_if_their_pixels_are():
    deep = np.asarray(GREY).astype(np.uint16) * 257
    forms = [saved(GREY, dpi=(72, 72)), saved(GREY.convert("RGBA"), "TIFF"), saved(GREY, "BMP")]
    assert {digest(file) for file in [*forms, saved(Image.fromarray(deep))]} == {
        digest(saved(GREY))
    }
    deep[0, 0] += 1
    assert digest(saved(Image.fromarray(deep))) != digest(saved(GREY))
    photo = saved(picture("cat", 0, (64, 64)), "JPEG")
    assert digest(saved(Image.open(photo))) == digest(photo)
    np.testing.assert_array_equal(
        decode_and_identify(photo, 4, 4, 3)[0], decode_image(photo, 4, 4, 3)
    )


def test_avif_is_read():
    pixels = decode_image(saved(Image.new("RGB", (16, 16), (200, 30, 90)), "AVIF"), 4, 4, 3)
    np.testing.assert_allclose(pixels[0, 0].astype(int), (200, 30, 90), atol=4)


def raw_tiff(values, extra_sample=None, deflate=False):
    """Pillow cannot write these."""
    height, width, bands = values.shape
    content = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1, 262: 2}
    tags |= {273: 8, 277: bands, 279: len(content)}
    tags |= {} if extra_sample is None else {338: extra_sample}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(content))
    return io.BytesIO(header + content + struct.pack("<H", len(tags)) + entries + bytes(4))


def colour_png(values):
    height, width, _ = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0)
    chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, b"IDAT" + zlib.compress(rows), b"IEND")
    )
    return io.BytesIO(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize("write", [colour_png, raw_tiff, lambda x: raw_tiff(x, deflate=True)])
def test_16_bit_colour_keeps_its_low_byte(write):
    values = np.asarray(COLOUR).astype("<u2") + 1000
    pixels = decode_image(write(values), 12, 20, 3, deep=True)
    np.testing.assert_allclose(pixels * 257, values, atol=0.01)


@pytest.mark.parametrize(("extra_sample", "is_alpha"), [(None, False), (0, False), (2, True)])
def test_a_tiff_says_whether_its_fourth_band_is_alpha(extra_sample, is_alpha):
    pixels = decode_image(raw_tiff(np.dstack([COLOUR, GREY]), extra_sample), 12, 20, 3)
    assert np.array_equal(pixels, COLOUR) != is_alpha


def test_a_band_that_would_hide_the_whole_picture_is_not_alpha():
    image = COLOUR.copy()
    image.putalpha(0)
    np.testing.assert_array_equal(decode_image(saved(image), 12, 20, 3), COLOUR)
    assert decode_image(saved(Image.new("RGBA", (2, 2))), 2, 2, 1).min() == 255


def header_only_png(side):
    content = bytearray(saved(GREY).getvalue())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return io.BytesIO(content)


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        (header_only_png(10_001), "more than 100,000,000 pixels"),
        (header_only_png(60_000), "more than 100,000,000 pixels"),
        (io.BytesIO(saved(COLOUR).getvalue()[:300]), "truncated"),
        (io.BytesIO(b""), "not a JPEG"),
        (saved(GREY, "EPS"), "not a JPEG"),
        (saved(Image.new("F", (2, 2), 3.5), "TIFF"), "scale is unknown"),
        (saved(Image.new("F", (2, 2), np.nan), "TIFF"), "not finite"),
    ],
)
def test_a_refusal_gives_its_reason(file, reason):
    with pytest.raises(ValueError, match=reason):
        decode_image(file, 8, 8, 3)
