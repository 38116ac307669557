"""Chooses one layer's loss scale from its gradient (Zhao, Vogel and Ahmed, arXiv 1910.12385)."""

import math
from statistics import NormalDist
from typing import NamedTuple

import chainer
import numpy as np
from chainer.types import NdArray

SMALLEST, LARGEST = 6e-8, 65504  # These are the limits of float16.
MAX_SCALE = 32800
TOLERATED = 0.001  # The share of a gradient's values that may underflow.

# A standard normal variable's absolute value is below the first with that probability, and its
# value is below the second with the same.
_NEAR_ZERO = NormalDist().inv_cdf((1 + TOLERATED) / 2)
_LOWER_TAIL = NormalDist().inv_cdf(TOLERATED)


class Statistics(NamedTuple):
    """Describes a gradient. `min` and `max` are of its absolute values, without the zeros."""

    size: int
    nonzero: int
    min: float
    max: float
    mean: float
    std: float
    norm: float
    log_mean: float  # The mean of the logarithms of the same absolute values.
    log_std: float
    channel_sum: float  # The largest sum of absolute values in one channel.

    @classmethod
    def of(cls, gradient: NdArray) -> "Statistics":
        xp = chainer.backend.get_array_module(gradient)
        values = gradient.astype(np.float64)  # Squares of small gradients underflow in float32.
        sizes = abs(values)
        nonzero = sizes[sizes != 0]
        if not nonzero.size:
            return cls(values.size, 0, *[0.0] * 8)
        logs = xp.log(nonzero)
        numbers = (
            *(nonzero.min(), nonzero.max(), values.mean(), values.std()),
            *(xp.sqrt((values * values).sum()), logs.mean(), logs.std()),
            sizes.sum(axis=(0, *range(2, sizes.ndim))).max(),
        )
        return cls(values.size, nonzero.size, *map(float, numbers))


class Choice(NamedTuple):
    """Holds a scale at each stage: as wanted, limited, rounded down, and under `MAX_SCALE`."""

    unbound: float
    bound: float
    power_of_two: float
    final: float


def choose(wanted: float, limit: float, earlier: float = 1) -> Choice:
    """Choose a further scale, for a gradient that has been multiplied by `earlier`."""
    bound = min(max(wanted, 1), limit)
    final = _round_down(min(bound, MAX_SCALE, MAX_SCALE / earlier))
    return Choice(wanted, bound, _round_down(bound), final)


def wanted_for_cast(gradient: Statistics) -> float:
    """Return the scale that keeps normally distributed values from underflowing."""
    return SMALLEST / (_NEAR_ZERO * (gradient.std or gradient.max))


def wanted_for_long_tail(gradient: Statistics) -> float:
    """Return the scale for log-normal values, such as the gradients of class scores."""
    return SMALLEST * math.exp(-_LOWER_TAIL * gradient.log_std - gradient.log_mean)


def wanted_for_layer(gradient: Statistics, W: NdArray) -> float:
    """Return the scale for the gradient of the layer's input, which sums products with `W`."""
    n_terms, mean_square = W.size / W.shape[1], float((W * W).mean())
    deviation = gradient.norm * math.sqrt(n_terms / 2 * mean_square / gradient.size)
    return SMALLEST / (_NEAR_ZERO * deviation) if deviation else 1


def choose_for_layer(gradient: Statistics, x: NdArray, W: NdArray) -> Choice:
    """Choose a scale for the cast to float16, times a further one for the layer's products.

    The gradient must be finite, and not all zero.
    """
    cast_limit = LARGEST / gradient.max
    cast = choose(max(wanted_for_cast(gradient), wanted_for_long_tail(gradient)), cast_limit).final
    # These bound the sums in the gradient of the input, and in those of the filters and biases.
    input_sum = W.size / W.shape[1] * gradient.max * float(abs(W).max())
    parameter_sum = gradient.channel_sum * max(float(abs(x).max()), 1)
    limit = LARGEST / max(input_sum, parameter_sum)
    further = choose(wanted_for_layer(gradient, W) / cast, limit / cast, cast)
    return Choice(*(cast * scale for scale in further))


def _round_down(scale: float) -> float:
    """Round down to a power of two, by which multiplying and dividing are exact."""
    return 2.0 ** (math.frexp(scale)[1] - 1)
