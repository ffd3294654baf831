"""Fits src/cpu/approximate_tables.h to an H100's own results: python tests/python/fit_approximate.py

On each piece, an instruction's results bound c0 + c1 · x + c2 · square(x) from both sides. Least squares come close to
c1 and c2, and the bounds then leave a range for c0.
"""

import itertools
from pathlib import Path

import numpy as np

from approximate_support import ROOT, binade

ONE = 2.0**40
X = np.arange(2**17)
SQUARE = sum((X >> j & 1) * ((X % 2**j >> 18 - j) + 2 ** (2 * j - 19)) for j in range(10, 17))
TANH_PIECES = 1, 1, 1, 2, 2, 4, 4, 4, 8, 16, 8  # in each binade from 2^-8 on


def bounds(y):
    """The least and the greatest sum that is truncated to each result."""
    return np.ceil(y * np.float64(ONE)), np.ceil(np.nextafter(y, np.float32(np.inf)) * np.float64(ONE)) - 1


def without_one(low, high):
    """`log2` and `rsqrt` treat an input of 1 as a special case."""
    low[0], high[0] = 0, ONE
    return low, high


def log2_bounds():
    """Results keep 36 fraction bits. Those below 0 are ones' complements, and show the last bits of the last pieces."""
    (low, high), (least, most) = (np.array(bounds(abs(binade("log2", power)))) for power in (0, -1))
    low, high = without_one(low, high)
    return np.maximum(low, ONE - 1 - (most // 16 * 16 + 15)), np.minimum(high // 16 * 16 + 15, ONE - 1 - least)


def fit(low, high):
    x, square = (each[:: len(X) // len(low)] for each in (X, SQUARE))
    terms, weights = np.stack([np.ones_like(x), x, square], 1), 1 / (high - low + 1)
    _, *near = np.linalg.lstsq(terms * weights[:, None], (low + high) / 2 * weights)[0]
    for step, *offsets in itertools.product((4, 1), (0, -1, 1), (0, -1, 1, -2, 2)):
        c1, c2 = (step * (round(c / step) + offset) for c, offset in zip(near, offsets, strict=True))
        least, most = int((low - c1 * x - c2 * square).max()), int((high - c1 * x - c2 * square).min())
        if least <= most:
            return next(c0 for bits in range(40, -1, -1) if (c0 := most >> bits << bits) >= least), c1, c2
    raise ValueError(f"no quadratic near {near} fits")


def pieces(limits, count):
    return [fit(*piece) for piece in zip(*(np.split(each, count) for each in limits), strict=True)]


def main(path: Path):
    tanh = (pieces(bounds(binade("tanh", i - 8)[:: 64 // count]), count) for i, count in enumerate(TANH_PIECES))
    tables = {
        "exp2": pieces(bounds(binade("exp2", 0) / 2), 64),
        "log2": pieces(log2_bounds(), 64),
        "reciprocal": pieces(bounds(binade("reciprocal", 0)), 128),
        "rsqrt": pieces(without_one(*bounds(binade("rsqrt", 0))), 64) + pieces(bounds(binade("rsqrt", 1)), 64),
        "tanh": list(itertools.chain(*tanh)),
    }
    text = path.read_text().partition("// clang-format off\n")
    lines = []
    for name, table in tables.items():
        rows = [f"{{{c0:#013x}, {c1:7}, {c2:7}}}," for c0, c1, c2 in table]
        body = (f"  {' '.join(rows[i : i + 3])}" for i in range(0, len(rows), 3))
        lines += [f"inline constexpr Piece {name}_pieces[{len(table)}] = {{", *body, "};"]
    path.write_text("".join(text[:2]) + "\n".join([*lines, "// clang-format on" + text[2].partition("format on")[2]]))


if __name__ == "__main__":
    main(ROOT / "src/cpu/approximate_tables.h")
