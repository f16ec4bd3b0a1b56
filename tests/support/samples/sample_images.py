"""Small images for the tests of vision models."""

import base64
import io

import numpy as np
from PIL import Image


def picture(seed, size=(96, 64), format="PNG"):
    """Return an image of 4 by 4 random blocks of colour, in base64."""
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return encoded(Image.fromarray(pixels).resize(size, Image.NEAREST), format)


def encoded(image, format="PNG", **options):
    """Return a Pillow image as a file of this format, in base64."""
    file = io.BytesIO()
    image.save(file, format, **options)
    return base64.b64encode(file.getvalue()).decode()


def shown(*pictures, text="What is this?"):
    """Return the content of an OpenAI message that asks about these base64 images or URLs."""
    urls = (p if ":" in p[:16] else f"data:image/png;base64,{p}" for p in pictures)
    return [
        *({"type": "image_url", "image_url": {"url": url}} for url in urls),
        {"type": "text", "text": text},
    ]
