"""Reads a digit from `rows`: seven strings of five pixels, with `#` for ink.

The network is fitted at import, on noisy copies of the font below. That happens once, in the
template, and every handler shares the weights.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

FONT = """
.###. ..#.. .###. ##### ...#. ##### ..##. ##### .###. .###.
#...# .##.. #...# ...#. ..##. #.... .#... ....# #...# #...#
#..## ..#.. ....# ..#.. .#.#. ####. #.... ...#. #...# #...#
#.#.# ..#.. ...#. ...#. #..#. ....# ####. ..#.. .###. .####
##..# ..#.. ..#.. ....# ##### ....# #...# .#... #...# ....#
#...# ..#.. .#... #...# ...#. #...# #...# .#... #...# ...#.
.###. .###. ##### .###. ...#. .###. .###. .#... .###. .##..
"""
WIDTH, HEIGHT = 5, 7
HIDDEN_UNITS = 128
FLIPPED_PIXELS = 0.1
STEPS, BATCH, LEARNING_RATE = 400, 128, 0.2


def to_pixels(rows: list[str]) -> Matrix:
    return np.array([1.0 if pixel == "#" else -1.0 for row in rows for pixel in row])


def predict(pixels: Matrix, first: Matrix, second: Matrix) -> tuple[Matrix, Matrix]:
    """Returns the hidden layer and each digit's probability."""
    hidden = np.maximum(pixels @ first, 0)
    scores = hidden @ second
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return hidden, weights / weights.sum(axis=-1, keepdims=True)


def fit() -> tuple[Matrix, Matrix]:
    lines = [line.split() for line in FONT.strip().splitlines()]
    glyphs = np.array([to_pixels(list(rows)) for rows in zip(*lines, strict=True)])
    random = np.random.default_rng(0)
    first = random.normal(0, 0.1, (WIDTH * HEIGHT, HIDDEN_UNITS))
    second = random.normal(0, 0.1, (HIDDEN_UNITS, len(glyphs)))
    for _ in range(STEPS):
        labels = random.integers(len(glyphs), size=BATCH)
        flips = random.random((BATCH, WIDTH * HEIGHT)) < FLIPPED_PIXELS
        pixels = np.where(flips, -glyphs[labels], glyphs[labels])
        hidden, error = predict(pixels, first, second)
        error[np.arange(BATCH), labels] -= 1
        first -= LEARNING_RATE / BATCH * pixels.T @ ((error @ second.T) * (hidden > 0))
        second -= LEARNING_RATE / BATCH * hidden.T @ error
    return first, second


WEIGHTS = fit()


def main(args: dict[str, Any]) -> dict[str, Any]:
    rows = args.get("rows")
    if not isinstance(rows, list) or [len(str(row)) for row in rows] != [WIDTH] * HEIGHT:
        return {"error": f"rows must be {HEIGHT} strings of {WIDTH} pixels"}
    _, probabilities = predict(to_pixels([str(row) for row in rows]), *WEIGHTS)
    return {"digit": int(probabilities.argmax()), "confidence": float(probabilities.max())}
