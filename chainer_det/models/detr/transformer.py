"""Defines DETR's encoder and decoder. Their links are named as in the published weights."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import Variable

from chainer_det.models.layers.attention import Attention
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.boxes import Array

HEAD_WIDTH = 32
_HIDDEN_FACTOR = 8  # The hidden layer of a block is this many times as wide as a token.
_EPS = 1e-5


class Transformer(chainer.Chain):
    """Maps the features of one image, (1, width, H, W), to one row for each query."""

    def __init__(self, width: int, depth: int, n_queries: int) -> None:
        super().__init__()
        with self.init_scope():
            self.encoder = chainer.ChainList(*(_EncoderLayer(width) for _ in range(depth)))
            self.decoder = chainer.ChainList(*(_DecoderLayer(width) for _ in range(depth)))
            self.layernorm = L.LayerNormalization(width, _EPS)
            self.queries = chainer.Parameter(chainer.initializers.Normal(1), (n_queries, width))

    def forward(self, features: Variable) -> Variable:
        (positions,) = _SinePositions(features.shape[1]).apply((features,))
        cells = features.transpose(0, 2, 3, 1).reshape(-1, features.shape[1])
        for layer in self.encoder:
            cells = layer(cells, positions)
        keys, h = cells + positions, Variable(self.xp.zeros_like(self.queries.array))
        for layer in self.decoder:
            h = layer(h, self.queries, keys, cells)
        return self.layernorm(h)


class _Attention(chainer.Chain):
    def __init__(self, width: int) -> None:
        super().__init__()
        with self.init_scope():
            self.q_proj, self.k_proj = L.Linear(width, width), L.Linear(width, width)
            self.v_proj, self.out_proj = L.Linear(width, width), L.Linear(width, width)

    def forward(self, query: Variable, key: Variable, value: Variable) -> Variable:
        inputs = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        return self.out_proj(*Attention(HEAD_WIDTH).apply(inputs))


class _EncoderLayer(chainer.Chain):
    def __init__(self, width: int) -> None:
        super().__init__()
        with self.init_scope():
            self.self_attn = _Attention(width)
            self.self_attn_layer_norm = L.LayerNormalization(width, _EPS)
            self.fc1 = L.Linear(width, _HIDDEN_FACTOR * width)
            self.fc2 = L.Linear(_HIDDEN_FACTOR * width, width)
            self.final_layer_norm = L.LayerNormalization(width, _EPS)

    def forward(self, h: Variable, positions: Variable) -> Variable:
        return self.feed_forward(self.attend_to_itself(h, positions))

    def attend_to_itself(self, h: Variable, positions: Variable) -> Variable:
        placed = h + positions
        return self.self_attn_layer_norm(h + self.self_attn(placed, placed, h))

    def feed_forward(self, h: Variable) -> Variable:
        return self.final_layer_norm(h + self.fc2(F.relu(self.fc1(h))))


class _DecoderLayer(_EncoderLayer):
    """Adds attention to the image's cells between the two steps of an encoder layer."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        with self.init_scope():
            self.encoder_attn = _Attention(width)
            self.encoder_attn_layer_norm = L.LayerNormalization(width, _EPS)

    def forward(  # type: ignore[override]
        self, h: Variable, queries: Variable, keys: Variable, cells: Variable
    ) -> Variable:
        h = self.attend_to_itself(h, queries)
        h = self.encoder_attn_layer_norm(h + self.encoder_attn(h + queries, keys, cells))
        return self.feed_forward(h)


class _SinePositions(chainer.FunctionNode):
    """Encodes each cell of a map as sines and cosines of its row, and then of its column."""

    def __init__(self, width: int) -> None:
        pair, is_cosine = np.divmod(np.arange(width // 2), 2)
        # Multiplying a cell's (y, x), each from 0 to 1, by this matrix gives its angles.
        self._rates = np.kron(np.eye(2), 2 * np.pi / 10000 ** (4 * pair / width)).astype(np.float32)
        self._phases = np.tile(is_cosine * np.pi / 2, 2).astype(np.float32)

    def forward(self, inputs: tuple[Array]) -> tuple[Array]:
        grid = inputs[0].shape[2:]
        places = ((np.indices(grid).reshape(2, -1).T + 1) / grid).astype(np.float32)
        device = chainer.backend.get_device_from_array(inputs[0])
        return (device.send(np.sin(places @ self._rates + self._phases)),)

    def to_onnx(self, g: Graph, features: Value) -> Value:
        grid = g.Shape(features).astype(np.float32)
        down, across = (
            (g.Range(0.0, grid[2 + axis], 1.0) + 1.0).reshape(*shape) / grid[2 + axis] * rates
            for axis, (shape, rates) in enumerate(zip([(-1, 1, 1), (1, -1, 1)], self._rates))
        )
        return g.Sin(down + across + self._phases).reshape(-1, len(self._phases))
