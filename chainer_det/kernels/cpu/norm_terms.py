"""Batch norm's arithmetic on vectors of one value a channel.

As NumPy calls, these few operations would be a good part of what a step cannot spread over threads.
`sums` are those of `channels.sums_and_products`, and the terms are what `channels.rescale` takes.
"""

import numpy as np

from chainer_det.kernels.cpu.jit import kernel
from chainer_det.structures.boxes import Array


@kernel
def of_stored(gamma: Array, beta: Array, mean: Array, var: Array, eps: float, out: Array) -> None:
    """Fills `out` with the scale and the bias that fixed statistics come to."""
    for c in range(len(gamma)):
        scale = gamma[c] / np.sqrt(var[c] + np.float32(eps))
        out[0, c], out[1, c] = scale, beta[c] - mean[c] * scale


@kernel
def of_batch(sums: Array, count: int, gamma: Array, beta: Array, eps: float, out: Array) -> None:
    """Fills `out` with the three terms, of which the first is the mean, `var` and `inv_std`."""
    for c in range(len(gamma)):
        mean = sums[0, c] / count
        spread = sums[1, c] / count - mean * mean
        var = np.float32(0 if spread < 0 else spread)
        inv_std = np.float32(1) / np.sqrt(var + np.float32(eps))
        out[0, c], out[1, c], out[2, c] = mean, gamma[c] * inv_std, beta[c]
        out[3, c], out[4, c] = var, inv_std


@kernel
def follow(average: Array, value: Array, decay: float, factor: float) -> None:
    for c in range(len(average)):
        average[c] = decay * average[c] + (1 - decay) * factor * value[c]


@kernel
def of_gradient(
    sums: Array, count: int, gamma: Array, mean: Array, inv_std: Array, out: Array
) -> None:
    """Fills `out` with the four terms of the input's gradient, and those of gamma and beta."""
    for c in range(len(gamma)):
        gbeta, scale = sums[0, c], gamma[c] * inv_std[c]
        ggamma = (sums[1, c] - gbeta * mean[c]) * inv_std[c]
        out[0, c], out[1, c] = mean[c], -scale * inv_std[c] * ggamma / count
        out[2, c], out[3, c], out[4, c], out[5, c] = -scale * gbeta / count, scale, ggamma, gbeta
