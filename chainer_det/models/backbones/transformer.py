"""Defines a frozen vision transformer. It computes on bare arrays, and keeps none of them."""

import math

import chainer
import cv2
import numpy as np
from chainer import Variable
from chainer.backends.cuda import to_cpu

from chainer_det.models.layers.attention import Attention
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.boxes import Array, Size

PATCH = 16
HEAD_WIDTH = 64
POSITION_GRID = 37  # The side of the grid that the position embeddings were trained on.
_EPS = 1e-6
# erf(x / sqrt(2)) is tanh of this odd polynomial, to 5e-5. NumPy has no erf.
_GELU_TERMS = (0.7975078843, 0.0370056460, -0.0003515169)


class _Linear(chainer.Link):
    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.add_persistent("W", np.zeros((n_out, n_in), np.float32))
        self.add_persistent("b", np.zeros(n_out, np.float32))

    def forward(self, x: Array) -> Array:
        y = x @ self.W.T
        y += self.b
        return y

    def to_onnx(self, g: Graph, x: Value) -> Value:
        return g.Gemm(x, self.W, self.b, transB=1)


class _Block(chainer.Chain):
    """Computes one layer. Its norms' parameters are folded into the linear layers after them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        with self.init_scope():
            self.qkv, self.project = _Linear(width, 3 * width), _Linear(width, width)
            self.widen, self.narrow = _Linear(width, 4 * width), _Linear(4 * width, width)

    def forward(self, tokens: Array) -> Array:
        parts = self.qkv(_normalised(tokens)).reshape(len(tokens), 3, -1).transpose(1, 0, 2)
        tokens = tokens + self.project(*Attention(HEAD_WIDTH).forward(tuple(parts)))
        return tokens + self.narrow(_gelu(self.widen(_normalised(tokens))))

    def to_onnx(self, g: Graph, tokens: Value) -> Value:
        def normalised(x: Value) -> Value:
            return g.LayerNormalization(x, np.ones(self.width, np.float32), epsilon=_EPS)

        parts = g.node("Split", [self.qkv.to_onnx(g, normalised(tokens))], 3, {"axis": 1})
        tokens = tokens + self.project.to_onnx(g, Attention(HEAD_WIDTH).to_onnx(g, *parts))
        h = self.widen.to_onnx(g, normalised(tokens))
        return tokens + self.narrow.to_onnx(g, h * (g.Erf(h * math.sqrt(0.5)) + 1.0) * 0.5)


class FrozenTransformer(chainer.Chain):
    """Maps images to the tokens of the middle and the last block, as one map at stride 16."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        if width % HEAD_WIDTH:
            raise ValueError(f"width must be a multiple of {HEAD_WIDTH}, got {width}")
        self.width, self.taps = width, sorted({(depth - 1) // 2, depth - 1})
        self.n_features = width * len(self.taps)
        self.add_persistent("patch_filters", np.zeros((width, 3, PATCH, PATCH), np.float32))
        self.add_persistent("positions", np.zeros((POSITION_GRID**2, width), np.float32))
        for name in ("patch_bias", "class_token", "gamma", "beta"):
            self.add_persistent(name, np.zeros(width, np.float32))
        with self.init_scope():
            self.blocks = chainer.ChainList(*(_Block(width) for _ in range(depth)))

    def forward(self, x: Variable) -> Variable:
        with chainer.no_backprop_mode():
            return _Apply(self).apply((x,))[0]

    def features(self, x: Array) -> Array:
        xp, grid = self.xp, (x.shape[2] // PATCH, x.shape[3] // PATCH)
        filters, offsets = self.patch_filters.reshape(self.width, -1), self._positions_on(grid)
        maps = xp.empty((len(x), *grid, self.n_features), np.float32)
        for image, features in zip(x, maps):
            image = image[:, : grid[0] * PATCH, : grid[1] * PATCH]
            patches = image.reshape(3, grid[0], PATCH, grid[1], PATCH).transpose(1, 3, 0, 2, 4)
            tokens = patches.reshape(len(offsets), -1) @ filters.T + self.patch_bias + offsets
            tokens, outputs = xp.concatenate([self.class_token[None], tokens]), []
            for number, block in enumerate(self.blocks):
                tokens = block(tokens)
                if number in self.taps:
                    outputs.append(_normalised(tokens[1:]) * self.gamma + self.beta)
            features[...] = xp.concatenate(outputs, axis=1).reshape(features.shape)
        return maps.transpose(0, 3, 1, 2)

    def to_onnx(self, g: Graph, x: Value) -> Value:
        h = g.Conv(x, self.patch_filters, self.patch_bias, strides=[PATCH, PATCH])
        table = self.positions.T.reshape(1, -1, POSITION_GRID, POSITION_GRID)
        h = h + g.Resize(np.ascontiguousarray(table), None, None, g.Shape(h), mode="cubic")
        tokens = g.Concat(self.class_token[None], g.Transpose(h.reshape(self.width, -1)), axis=0)
        outputs = []
        for number, block in enumerate(self.blocks):
            tokens = block.to_onnx(g, tokens)
            if number in self.taps:
                outputs.append(g.LayerNormalization(tokens, self.gamma, self.beta, epsilon=_EPS))
        rows = g.Transpose(g.Concat(*outputs, axis=1)).last(1, 1 << 30)
        return g.Reshape(rows, g.Concat([1, self.n_features], g.Shape(h, start=2), axis=0))

    def _positions_on(self, grid: Size) -> Array:
        table = to_cpu(self.positions).T.reshape(-1, POSITION_GRID, POSITION_GRID)
        planes = [cv2.resize(p, grid[::-1], interpolation=cv2.INTER_CUBIC) for p in table]
        return self.device.send(np.stack(planes, axis=2).reshape(-1, self.width))


class _Apply(chainer.FunctionNode):
    """Runs the whole transformer as one Chainer function, so that tracing can export it."""

    def __init__(self, transformer: FrozenTransformer) -> None:
        self._transformer, self.to_onnx = transformer, transformer.to_onnx

    def forward(self, inputs: tuple[Array]) -> tuple[Array]:
        return (self._transformer.features(inputs[0].astype(np.float32, copy=False)),)


def _normalised(tokens: Array) -> Array:
    centred = tokens - tokens.mean(axis=1, keepdims=True)
    centred *= ((centred * centred).mean(axis=1, keepdims=True) + _EPS) ** -0.5
    return centred


def _gelu(x: Array) -> Array:
    xp, (a, b, c) = chainer.backend.get_array_module(x), map(np.float32, _GELU_TERMS)
    square = xp.minimum(x * x, np.float32(50))  # The polynomial falls again beyond 50.
    h = square * c
    h += b
    h *= square
    h += a
    h *= x
    xp.tanh(h, out=h)
    h += 1
    h *= x
    h *= 0.5
    return h
