"""Brings images of more than 8 bits to the range 0 to 255."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

# The stored values that become 0 and 255, or a way to find them.
PixelRange = tuple[float, float] | Literal["auto", "high_byte"]

# Floats from 0 to 1, and sensors of 8, 10, 12, 14 and 16 bits.
_USUAL_MAXIMA = (1, 255, 1023, 4095, 16383, 65535)


def choose_range(extremes: Sequence[tuple[float, float]]) -> PixelRange:
    """Returns one range for all images, given each one's lowest and highest value.

    It is the smallest usual bit depth that holds them. Negative values, and values that fill
    under an eighth of that depth (as a thermal camera's do), get their own extremes instead.
    """
    if not extremes:
        return "high_byte"
    low, high = min(pair[0] for pair in extremes), max(pair[1] for pair in extremes)
    maximum = next((maximum for maximum in _USUAL_MAXIMA if high <= maximum), None)
    if low >= 0 and maximum and (low == high or high - low >= maximum / 8):
        return 0, maximum
    return low, high if high > low else low + 1


def to_8_bits(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """Scales the range to 0 to 255. Values outside it are clipped, and NaN becomes 0."""
    if isinstance(pixel_range, str):
        if values.dtype.kind == "f" or values.min() < 0 or values.max() > 0xFFFF:
            kind = "floating-point" if values.dtype.kind == "f" else "signed or 32-bit"
            raise ValueError(
                f"its {kind} values have no set range; train with `data.pixel_range=auto`, "
                "or save it with 8 or 16 unsigned bits"
            )
        return (values >> 8).astype(np.uint8)
    low, high = pixel_range
    scaled = (values.astype(np.float64) - low) * 256 / (high - low)
    return np.nan_to_num(scaled, copy=False).clip(0, 255).astype(np.uint8)
