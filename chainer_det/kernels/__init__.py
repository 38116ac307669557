"""Fast CPU operations. `plug.py` is the one place that puts them into Chainer.

Activations keep Chainer's NCHW shape but lie channels-last in memory from layer to layer, so
nothing is transposed in between. The operations themselves take and return NHWC arrays.
"""
