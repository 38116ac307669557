"""The `gpu` key of a config."""

from dataclasses import dataclass

from chainer_det.config.kinds import NonNegative


@dataclass(frozen=True)
class GPUSettings:
    workspace_mb: NonNegative = 1024  # cuDNN's scratch memory for one convolution.
    autotune: bool = False  # Time cuDNN's algorithms for each new shape.
    tf32: bool = True
    deterministic: bool = False
