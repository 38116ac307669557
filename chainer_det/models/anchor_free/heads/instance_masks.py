"""The head for instance masks.

A mask's logits are a weighted sum of patterns, and its code has the weights. Some patterns are
maps that the network draws for the whole image, as in YOLACT: they bring the fine edges. The others
are cosine waves across the object's box, which tell it from a neighbour that looks the same.
"""

from collections.abc import Sequence
from dataclasses import replace

import chainer
import chainer.functions as F
import chainer.links as L
import cv2
import numpy as np
from chainer import Variable
from chainercv.links import Conv2DBNActiv

from chainer_det.kernels.cpu.roi_functions import RoIAlign
from chainer_det.models.anchor_free.heads.base import (
    Features,
    ShapeHead,
    ShapeTargets,
    cross_entropy,
)
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.instances import Instances
from chainer_det.structures.outlines import Outlines
from chainer_det.structures.run_lengths import Patch
from chainer_det.tasks.instance_masks import EXPORTED_SIDE, InstanceMasks

N_MAPS, N_WAVES = 16, 5  # The waves are counted along each side.
_CHANNELS = 32
_LEARNED_SIDE = 20  # The loss looks at a grid of this many rows and columns in each box.
_MAX_SIDE = 512  # A larger mask is stored at this size, which the network's detail does not exceed.
_WEIGHT = 4


class InstanceMaskHead(ShapeHead):
    n_learning = 4

    def __init__(self, features: Features) -> None:
        super().__init__(InstanceMasks(), features, N_MAPS + N_WAVES**2)
        self._factor = features.stride // features.backbone_stride
        self._stride, init = features.backbone_stride / 2, chainer.initializers.HeNormal()
        with self.init_scope():
            self.coarse = Conv2DBNActiv(features.channels, _CHANNELS, 1, initialW=init)
            self.fine = Conv2DBNActiv(features.backbone_channels, _CHANNELS, 1, initialW=init)
            self.mix = Conv2DBNActiv(_CHANNELS, _CHANNELS, 3, pad=1, initialW=init)
            self.maps = L.Deconvolution2D(_CHANNELS, N_MAPS, 2, stride=2, initialW=init)

    def forward(self, levels: Sequence[Variable], finest: Variable) -> list[Variable]:
        h = self.coarse(levels[0])
        if self._factor > 1:
            h = F.unpooling_2d(h, self._factor, cover_all=False)
        return [*super().forward(levels, finest), self.maps(self.mix(h + self.fine(finest)))]

    def wanted(self, objects: Instances, size: Size) -> Array:
        masks = np.zeros((len(objects), _LEARNED_SIDE, _LEARNED_SIDE), np.float32)
        for row, box in enumerate(objects.bbox):
            patch = objects.fields["outlines"].patch(row, size)
            # It gets an empty border, but not where the image ends.
            pad = (np.array(patch.box) != (0, 0, *size)).astype(int)
            pixels = np.pad(patch.pixels.astype(np.float32), pad.reshape(2, 2).T)
            corner = np.tile(patch.box[:2] - pad[:2], 2)
            masks[row] = _sampled(pixels, box - corner, masks.shape[1:])
        return masks.reshape(-1, _LEARNED_SIDE**2)

    def errors(self, codes: Variable, targets: ShapeTargets, *shared: Variable) -> Variable:
        # Chainer's RoIAlign counts from the centres of pixels.
        align = RoIAlign(_LEARNED_SIDE, 1 / self._stride, 1)
        maps = align(shared[0], targets.bbox - self._stride / 2, targets.image)
        of_maps, of_waves = F.split_axis(codes, [N_MAPS], axis=2)
        logits = F.matmul(of_maps, maps.reshape(len(maps), N_MAPS, -1))
        logits += F.linear(of_waves, self.device.send(_waves_on_grid(_LEARNED_SIDE).T), None, 2)
        return _WEIGHT * F.mean(cross_entropy(logits, targets.wanted[:, None]), axis=2)

    def decode(
        self, bbox: Array, codes: Array, size: Size, zoom: Array, *shared: Array
    ) -> Outlines:
        """A mask covers pixels whose centres lie in its box, and at least one."""
        start = bbox[:, :2].round().clip(0, np.subtract(size, 1))
        extent = (bbox[:, 2:].round() - start).clip(1)
        grids = extent.clip(max=_MAX_SIDE).astype(int)
        in_maps = np.hstack([start, start + extent]) * np.tile(zoom / self._stride, 2)
        masks, maps = [], shared[0].transpose(1, 2, 0)
        for i, (box, code, grid) in enumerate(zip(in_maps, codes, grids.tolist())):
            top, left = (box[:2] - 1).clip(0).astype(int)
            near = maps[top : int(box[2]) + 2, left : int(box[3]) + 2] @ code[:N_MAPS]
            down, across = (
                _waves((start[i, k] + extent[i, k] * _centres(grid[k]) - low) / (high - low))
                for k, (low, high) in enumerate(bbox[i].reshape(2, 2).T)
            )
            logits = _sampled(near, box - (top, left, top, left), grid)
            logits += down.T @ code[N_MAPS:].reshape(N_WAVES, N_WAVES) @ across
            masks.append(Patch(0, 0, logits >= min(logits.max(), 0)).run_lengths())
        matrix = np.concatenate([np.eye(2) * (extent / grids)[:, None], start[..., None]], axis=2)
        return replace(Outlines.of(masks), matrix=matrix)

    def decode_in_onnx(
        self, g: Graph, bbox: Value, codes: Value, size: Value, zoom: Value, *shared: Value
    ) -> Value:
        side = EXPORTED_SIDE
        # A spare row, since a product of no rows fails.
        rois = g.Gather(bbox * g.Tile(zoom, [2]), [1, 0, 3, 2], axis=1)
        rois = g.Concat(rois, [[0.0] * 4], axis=0)
        codes = g.Concat(codes, [[0.0] * (N_MAPS + N_WAVES**2)], axis=0).expand(1)
        images = g.Expand([0], g.Shape(rois, end=1))
        grid = {"output_height": side, "output_width": side, "sampling_ratio": 1}
        maps = g.RoiAlign(shared[0], rois, images, spatial_scale=1 / self._stride, **grid)
        logits = g.MatMul(codes.last(0, N_MAPS), maps.reshape(-1, N_MAPS, side**2))
        logits += g.MatMul(codes.last(N_MAPS, 1 << 30), _waves_on_grid(side))
        return g.Slice(g.Sigmoid(logits).reshape(-1, side, side), [0], [-1], [0])


def _centres(n: int) -> Array:
    """Returns the middles of `n` equal parts of the range from 0 to 1."""
    return (np.arange(n) + 0.5) / n


def _waves(places: Array) -> Array:
    return np.cos(np.pi * np.arange(N_WAVES)[:, None] * places).astype(np.float32)


def _waves_on_grid(side: int) -> Array:
    return np.kron(*[_waves(_centres(side))] * 2)


def _sampled(plane: Array, box: Array, grid: Sequence[int]) -> Array:
    """Interpolates `plane` at the centres of a grid's cells in `box`, as RoIAlign does."""
    step = (box[2:] - box[:2]) / grid
    y, x = box[:2] + step / 2 - 0.5
    to_plane, flags = [[step[1], 0, x], [0, step[0], y]], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(
        plane, np.array(to_plane), grid[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
