"""Resizes an image. Takes `image` in base64 and `size`, and returns a JPEG in base64."""

import base64
import binascii
import io
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

MAX_SIZE = 1024

# Load the format plug-ins once, in the template, and not in every handler.
Image.preinit()


def main(args: dict[str, Any]) -> dict[str, Any]:
    size = args.get("size", 128)
    if not isinstance(size, int) or not 1 <= size <= MAX_SIZE:
        return {"error": f"size must be a whole number from 1 to {MAX_SIZE}"}
    try:
        original = Image.open(io.BytesIO(base64.b64decode(args["image"])))
    except (KeyError, TypeError, binascii.Error, UnidentifiedImageError):
        return {"error": "image must be a picture in base64"}
    # A JPEG can be decoded straight to a smaller size.
    original.draft("RGB", (size * 2, size * 2))
    image = ImageOps.exif_transpose(original).convert("RGB")
    image.thumbnail((size, size), Image.Resampling.LANCZOS)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=85)
    return {
        "image": base64.b64encode(encoded.getvalue()).decode(),
        "width": image.width,
        "height": image.height,
    }
