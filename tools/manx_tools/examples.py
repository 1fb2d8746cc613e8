"""Deploys the functions under examples/, and makes inputs for them."""

import base64
import io
import uuid
from collections.abc import Callable

from PIL import Image

from .node import ROOT, Node

SMUDGED_SEVEN = ["#####", "....#", ".#.#.", "..#..", ".#...", ".#..#", ".#..."]


def deploy(node: Node) -> None:
    def source(name: str) -> str:
        return (ROOT / "examples" / name).read_text()

    node.deploy("thumbnail", source("thumbnail.py"))
    node.deploy("digits", source("digits.py"))
    node.deploy("price-order", source("orders.py"), main="price")
    node.deploy("place-order", source("orders.py"), "place")
    node.deploy_sequence("order", ["price-order", "place-order"])


def picture(width: int, height: int) -> str:
    encoded = io.BytesIO()
    fractal = Image.effect_mandelbrot((width, height), (-2, -1.2, 1, 1.2), 100)
    fractal.convert("RGB").save(encoded, "JPEG")
    return base64.b64encode(encoded.getvalue()).decode()


def payload_makers() -> dict[str, Callable[[], object]]:
    image = picture(640, 480)
    return {
        "thumbnail": lambda: {"image": image, "size": 128},
        "digits": lambda: {"rows": SMUDGED_SEVEN},
        "order": lambda: {"id": str(uuid.uuid4()), "items": {"mug": 2, "tea": 3}},
    }
