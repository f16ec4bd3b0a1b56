"""Checks a client's image against the limits, and decodes it."""

from __future__ import annotations

import hashlib
import io
import secrets
import warnings
from array import array
from typing import NamedTuple

import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps

from scheduler.errors import RequestError

MAX_BYTES = 10 << 20
MAX_PIXELS = 25_000_000
MAX_IMAGES = 64
_MAX_ASPECT = 200
_LONGEST_SIDE = 2048  # a larger image is scaled down to it
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_SALT = secrets.token_bytes(16)  # so that nobody can make two images with the same tokens
_REMEMBERED = 4096
warnings.filterwarnings("ignore", module="PIL")  # they would be drawn over the screen


class Image(NamedTuple):
    data: bytes
    digest: bytes
    width: int  # as it is decoded
    height: int


def decode_image(data: bytes) -> Pillow.Image:
    """Upright, on white, in RGB. Only its header is read until it is known to be within limits."""
    try:
        picture: Pillow.Image
        with Pillow.open(io.BytesIO(data), formats=_FORMATS) as picture:
            (short, long), size = sorted(picture.size), "{} by {}".format(*picture.size)
            if short * long > MAX_PIXELS:
                raise Pillow.DecompressionBombError
            if long > _MAX_ASPECT * short:
                raise RequestError(
                    f"An image of {size} is over {_MAX_ASPECT} times as long as wide."
                )
            ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I"):  # 16 bits of grey, which converting would clip
            picture = picture.convert("I").point(lambda value: value / 256)
        mode = "RGBA" if picture.has_transparency_data else "RGB"
        if picture.mode != mode:  # Each copy at full size may take 100 MB.
            picture = picture.convert(mode)
    except RequestError:
        raise
    except Pillow.DecompressionBombError:
        raise RequestError(f"An image has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Exception:  # Pillow raises many kinds
        raise RequestError(f"An image is damaged, or is none of {', '.join(_FORMATS)}.") from None
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    if mode == "RGBA":
        picture = Pillow.alpha_composite(Pillow.new("RGBA", picture.size, "white"), picture)
    return picture.convert("RGB")


_sizes: dict[bytes, tuple[int, int] | str] = {}  # An image that was refused has the reason.


def validate_image(data: bytes, scope: str) -> Image:
    """An agent sends its images again at each turn, so each is decoded once in a scope."""
    digest = hashlib.blake2b(data, key=_SALT, digest_size=16).digest()
    if (size := _sizes.get(key := digest + scope.encode())) is None:
        if len(_sizes) >= _REMEMBERED:
            _sizes.clear()
        try:
            size = decode_image(data).size
        except RequestError as error:
            size = str(error)
        _sizes[key] = size
    if isinstance(size, str):
        raise RequestError(size)
    return Image(data, digest, *size)


def placeholder_tokens(image: Image, at: int, count: int) -> array[int]:
    """Tokens for the cells of one of its tiles, as `is_mid_image` knows them."""
    noise = hashlib.shake_128(image.digest + at.to_bytes(4)).digest(4 * count)
    ids = np.frombuffer(noise, np.int32) | np.int32(-(2**31) + 1)
    ids[0] -= 1
    return array("i", ids.tobytes())
