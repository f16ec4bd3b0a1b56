"""Pictures for the tiny models that see."""

import base64
import io

import numpy as np
from PIL import Image

from benchmarks.synthetic_models.vision_models import (
    VISION_ARCHITECTURES,
    write_vision_model,  # noqa: F401
)


def picture(seed, size=(96, 64), format="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return encoded(Image.fromarray(pixels).resize(size, Image.NEAREST), format)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return base64.b64encode(file.getvalue()).decode()


def shown(*pictures, text="What is this?"):
    """As the content of an OpenAI message."""
    urls = (one if ":" in one[:16] else f"data:image/png;base64,{one}" for one in pictures)
    return [
        *({"type": "image_url", "image_url": {"url": url}} for url in urls),
        {"type": "text", "text": text},
    ]
