"""Adds small trainable layers to DINOv2's frozen vision transformer (Oquab et al., 2023)."""

from pathlib import Path

import chainer
import chainer.functions as F
import cv2
import numpy as np
from chainer import Variable
from chainercv.links import Conv2DBNActiv

from chainer_det.config.kinds import Count
from chainer_det.errors import UserError, listing
from chainer_det.models.backbones.base import Backbone
from chainer_det.models.backbones.transformer import PATCH, FrozenTransformer
from chainer_det.models.inputs import IMAGENET_MEAN, IMAGENET_STD
from chainer_det.models.weights import timm
from chainer_det.models.weights.fitting import assign
from chainer_det.models.weights.npz import Arrays, arrays_of
from chainer_det.structures.boxes import Array


class DINOv2(Backbone, chainer.Chain):
    """Returns maps at strides 4, 8, 16 and 32. It needs `pretrained: dinov2`, since it is frozen.

    The transformer gives the map at stride 16, and needs no backward pass. The finer maps come
    from a few convolutions on the image, and the coarsest from one on the transformer's output.
    The defaults are those of `facebook/dinov2-small`; `-base` has a `width` of 768.
    """

    strides = (4, 8, 16, 32)
    needs_weights = True
    published_weights = {"dinov2": "facebook/dinov2-small"}

    def __init__(self, width: Count = 384, depth: Count = 12) -> None:
        super().__init__()
        init = chainer.initializers.HeNormal()
        with self.init_scope():
            self.transformer = FrozenTransformer(width, depth)
            n_features = self.transformer.n_features
            self.fine = chainer.ChainList(
                *(
                    Conv2DBNActiv(n_in, n_out, 3, stride, 1, initialW=init)
                    for n_in, n_out, stride in ((3, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64, 1))
                )
            )
            self.coarse = Conv2DBNActiv(n_features, 256, 1, initialW=init)
        self.widths = (32, 64, n_features, 256)

    def forward(self, x: Variable) -> list[Variable]:
        finest = self.fine[1](self.fine[0](x))
        features = self.transformer(x)
        coarsest = self.coarse(F.average_pooling_2d(features, 2))
        return [finest, self.fine[3](self.fine[2](finest)), features, coarsest]

    def import_weights(self, source: str | Path) -> None:
        theirs, ours = timm.read_timm(source), arrays_of(self.transformer)
        depth = len(self.transformer.blocks)
        if any(name.startswith(f"encoder.layer.{depth}.") for name in theirs):
            raise UserError(f"{source} is a DINOv2 whose depth is more than {depth}")
        try:
            arrays = _converted(theirs, depth)
        except KeyError as error:
            raise UserError(f"{source} is not a DINOv2 of this depth: it has no {error}") from None
        if unfit := [name for name, array in ours.items() if arrays[name].shape != array.shape]:
            raise UserError(f"{source} is a DINOv2 of another width: see {listing(unfit)}")
        if not np.allclose(timm.read_normalisation(source), [IMAGENET_MEAN, IMAGENET_STD]):
            raise UserError(f"{source} was not trained with ImageNet's normalisation, as DINOv2 is")
        assign(self.transformer, arrays)


def _converted(theirs: Arrays, depth: int) -> Arrays:
    """Convert the arrays of the `transformers` library, folding scales into the linear layers."""
    filters = theirs["embeddings.patch_embeddings.projection.weight"] / IMAGENET_STD
    # Shrinking each patch to the size that was trained on is linear, so the filters can do it.
    shrink = cv2.resize(
        np.eye(PATCH, dtype=np.float32), (PATCH, filters.shape[2]), interpolation=cv2.INTER_AREA
    )
    positions = theirs["embeddings.position_embeddings"][0]
    arrays = {
        "patch_filters": shrink.T @ filters @ shrink,
        "patch_bias": theirs["embeddings.patch_embeddings.projection.bias"],
        "class_token": theirs["embeddings.cls_token"][0, 0] + positions[0],
        "positions": positions[1:],
        "gamma": theirs["layernorm.weight"],
        "beta": theirs["layernorm.bias"],
    }
    for number in range(depth):
        prefix = f"encoder.layer.{number}."
        block = {k.removeprefix(prefix): a for k, a in theirs.items() if k.startswith(prefix)}
        attention = [f"attention.attention.{name}" for name in ("query", "key", "value")]
        layers = {
            "qkv": _after_norm(block, attention, "norm1"),
            "project": _before_scale(block, "attention.output.dense", "layer_scale1"),
            "widen": _after_norm(block, ["mlp.fc1"], "norm2"),
            "narrow": _before_scale(block, "mlp.fc2", "layer_scale2"),
        }
        for name, (W, b) in layers.items():
            arrays |= {f"blocks/{number}/{name}/W": W, f"blocks/{number}/{name}/b": b}
    return arrays


def _after_norm(block: Arrays, layers: list[str], norm: str) -> tuple[Array, Array]:
    W, b = (np.concatenate([block[f"{n}.{kind}"] for n in layers]) for kind in ("weight", "bias"))
    return W * block[f"{norm}.weight"], b + W @ block[f"{norm}.bias"]


def _before_scale(block: Arrays, layer: str, scale: str) -> tuple[Array, Array]:
    factors = block[f"{scale}.lambda1"]
    return block[f"{layer}.weight"] * factors[:, None], block[f"{layer}.bias"] * factors
