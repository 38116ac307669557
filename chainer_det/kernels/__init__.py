"""Fast operations. `plug.py` is the one place that puts them into Chainer.

On a CPU, activations keep Chainer's NCHW shape but lie channels-last in memory from layer to
layer, so nothing is transposed in between. The operations themselves take and return NHWC arrays.
"""
