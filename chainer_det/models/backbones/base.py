"""Declares what a built-in backbone offers, and finds out the same about a user's backbone."""

from pathlib import Path
from typing import NamedTuple

import chainer
import numpy as np

from chainer_det.errors import UserError, errors_at
from chainer_det.models.inputs import IMAGENET_MEAN, run_on_zeros
from chainer_det.models.weights import timm
from chainer_det.models.weights.fitting import load_whole
from chainer_det.models.weights.npz import read_npz
from chainer_det.models.weights.pretrained import require_source
from chainer_det.structures.boxes import Array, Size


class Backbone:
    """A backbone takes images less `mean`, and returns a list of feature maps, finest first."""

    strides: tuple[int, ...]
    widths: tuple[int, ...]
    mean: Array = IMAGENET_MEAN
    needs_weights = False  # Whether it is of no use without pretrained weights.
    rounds_up = False  # Whether a map's sides are the image's over the stride, rounded up.
    # The Hugging Face repository that each name for `pretrained` stands for.
    published_weights: dict[str, str] = {}

    def import_weights(self, source: str | Path) -> None:
        """Load from a repository or a safetensors file. `published_weights` requires this."""
        raise NotImplementedError


class FeatureMaps(NamedTuple):
    """Describes the maps of a backbone that a model uses: those from `first` on."""

    first: int
    strides: tuple[int, ...]
    widths: tuple[int, ...]


def feature_maps(backbone: chainer.Link, min_stride: int, size: int = 128) -> FeatureMaps:
    """Describe the maps whose stride is `min_stride` or more.

    A user's backbone is run once to find them, on an image of `size`.
    """
    if isinstance(backbone, Backbone):
        strides, widths = backbone.strides, backbone.widths
    else:
        maps = run_on_zeros(backbone, 1, 3, size, size)
        if not isinstance(maps, list | tuple) or not all(getattr(h, "ndim", 0) == 4 for h in maps):
            raise ValueError("a backbone must return a list of NCHW feature maps, finest first")
        strides = tuple(2 ** round(np.log2(size / h.shape[2])) for h in maps)
        widths = tuple(h.shape[1] for h in maps)
    if list(strides) != sorted(strides) or strides[-1] < min_stride:
        raise ValueError(
            f"the backbone's maps have the strides {list(strides)}; they must go from fine to "
            f"coarse and reach min_stride ({min_stride})"
        )
    first = sum(stride < min_stride for stride in strides)
    return FeatureMaps(first, strides[first:], widths[first:])


def map_sizes(backbone: chainer.Link, size: Size) -> list[Size]:
    """Return each map's size for an image of `size`. The backbone may be run once to find them."""
    if isinstance(backbone, Backbone) and backbone.rounds_up:
        return [(-(-size[0] // stride), -(-size[1] // stride)) for stride in backbone.strides]
    return [h.shape[2:] for h in run_on_zeros(backbone, 1, 3, *size)]


def input_mean(backbone: chainer.Link) -> Array:
    return backbone.mean if isinstance(backbone, Backbone) else IMAGENET_MEAN


def check_backbone_weights(backbone: chainer.Link, source: str | Path) -> None:
    """Refuse a `pretrained` that this backbone cannot take, without downloading it."""
    published = backbone.published_weights if isinstance(backbone, Backbone) else {}
    if not published and (timm.is_timm(source) or source == "imagenet"):
        raise UserError(
            f"pretrained: there are no ImageNet weights for {type(backbone).__name__}; "
            "set model.pretrained to null, or to an .npz file of this backbone"
        )
    require_source(source, list(published or ["imagenet"]))


def load_backbone_weights(backbone: chainer.Link, source: str | Path) -> None:
    check_backbone_weights(backbone, source)
    if isinstance(backbone, Backbone):
        source = backbone.published_weights.get(str(source), source)
        if timm.is_timm(source):
            return backbone.import_weights(source)
    arrays = read_npz(Path(source))
    with errors_at(f"pretrained: {source}"):
        load_whole(backbone, arrays)
