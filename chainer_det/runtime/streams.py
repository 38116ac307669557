"""Makes random streams that depend on their purpose, never on the process that draws from them."""

import random
import zlib

import numpy as np
from chainer.backends import cuda


def stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *position])


def seed_host_generators(rng: np.random.Generator) -> None:
    """Seed NumPy's and Python's global generators, from which users' code draws."""
    words = rng.integers(1 << 32, size=4)
    np.random.seed(words[:2])
    random.seed(int(words[2]) << 32 | int(words[3]))


def seed_global_generators(rng: np.random.Generator, on_gpu: bool = False) -> None:
    """Seed every generator that Chainer draws from: initial weights, dropout, noise."""
    seed_host_generators(rng)
    if on_gpu:
        cuda.cupy.random.seed(int(rng.integers(1 << 32)))
