"""Records a function's forward and backward pass once, and replays them without Chainer's graph.

The same code serves a CPU and a GPU. A replay calls the same kernels in the same order, so it gives
the same bits.
"""

from chainer_det.kernels.recording import computed, constant
from chainer_det.kernels.replay.replayer import Replayer, replayed

__all__ = ["Replayer", "computed", "constant", "replayed"]
