"""Each family's `predict` as an ONNX graph, from the image to its boxes, labels and scores."""

from typing import Any

import chainer.functions as F
import numpy as np

from chainer_det.errors import UserError
from chainer_det.inference.export import boxes
from chainer_det.inference.export.graph import Graph, Value
from chainer_det.inference.export.tracing import trace
from chainer_det.models.faster_rcnn.prediction import TwoStagePrediction
from chainer_det.models.faster_rcnn.vgg import FasterRCNNVGG16
from chainer_det.models.ssd.network import SSDPrediction
from chainer_det.models.ssd.targets import default_boxes, offset_scale

INPUT = "image"


def build_onnx(model: Any) -> Any:
    if not isinstance(model, SSDPrediction | TwoStagePrediction):
        raise UserError(
            f"{type(model).__name__}.predict cannot be exported: only the built-in SSD and Faster "
            "R-CNN models can, with any backbone"
        )
    g = Graph()
    family = _ssd if isinstance(model, SSDPrediction) else _faster_rcnn
    bbox, label, score = family(g, model, Value(g, INPUT))
    return g.model(
        {INPUT: [3, "height", "width"]},
        {
            "boxes": (bbox, np.float32, ["detections", 4]),
            "labels": (label.astype(np.int32), np.int32, ["detections"]),
            "scores": (score, np.float32, ["detections"]),
        },
    )


def _prepare(g: Graph, model: Any, image: Value, size: Any) -> Value:
    shape = g.Concat([1, 3], size, axis=0)
    return g.Resize(image.expand(0), None, None, shape, mode="linear") - np.asarray(
        model.mean, np.float32
    )


def _ssd(g: Graph, model: Any, image: Value) -> list[Value]:
    original, side = g.Shape(image, start=1), model.insize
    offsets, logits = trace(g, model, _prepare(g, model, image, [side, side]), (1, 3, side, side))
    anchors = g.constant(default_boxes(model).astype(np.float32))
    bbox = boxes.decode(g, anchors, offsets * offset_scale(model))
    for_each_class = g.Expand(bbox, [model.n_fg_class, 1, 1])
    bbox, label, score = boxes.select_detections(g, model, for_each_class, logits[0])
    bbox = bbox * (boxes.twice(g, original) / float(side))
    if model.clips_boxes:
        return boxes.without_empty(g, boxes.clip(g, bbox, original), label, score)
    return [bbox, label, score]


def _faster_rcnn(g: Graph, model: Any, image: Value) -> list[Value]:
    original = g.Shape(image, start=1)
    sides = original.astype(np.float64)
    scale = g.Min(
        g.Div(np.float64(model.min_size), g.ReduceMin(sides)),
        g.Div(np.float64(model.max_size), g.ReduceMax(sides)),
    )
    size = g.Max((sides * scale).astype(np.int64), 1)
    padded = (size + (model.stride - 1)) / model.stride * model.stride
    x = g.Pad(_prepare(g, model, image, size), g.Concat([0] * 6, padded - size, axis=0))
    if isinstance(model, FasterRCNNVGG16):
        rois, offsets, logits = _on_one_map(g, model, x, padded, scale.astype(np.float32))
    else:
        rois, offsets, logits = _on_pyramid(g, model, x, padded)
    rois = rois * (boxes.twice(g, original) / boxes.twice(g, size))
    by_class = g.Slice(g.Transpose(offsets, perm=[1, 0, 2]), [1], [1 << 30], [0])
    bbox = boxes.clip(g, boxes.decode(g, rois, by_class), original)
    return boxes.without_empty(g, *boxes.select_detections(g, model, bbox, logits))


def _on_one_map(g: Graph, model: Any, x: Value, size: Value, scale: Value) -> list[Value]:
    rpn, head, limits = model.rpn, model.head, model.rpn.proposal_layer

    def first_stage(x: Any) -> list[Any]:
        features = model.extractor(x)
        h = F.relu(rpn.conv1(features))
        return [features, rpn.loc(h), rpn.score(h)]

    def second_stage(pooled: Any) -> list[Any]:
        h = F.relu(head.fc7(F.relu(head.fc6(pooled))))
        return [head.cls_loc(h), head.score(h)]

    features, locs, logits = trace(g, first_stage, x, (1, 3, 32, 32))
    rois = _proposals(g, rpn.anchor_base, rpn.feat_stride, locs, size)
    large = g.GreaterOrEqual(
        boxes.shortest_side(g, rois), scale * float(limits.min_size)
    ).positions()
    score, best = g.top(g.Gather(_rows(g, logits, 2), 1, axis=1)[large], limits.n_test_pre_nms)
    rois = rois[large][best]
    rois = rois[boxes.suppress(g, rois, score, limits.nms_thresh, limits.n_test_post_nms)]
    # Rounded here, because ONNX Runtime would round halves another way.
    cells = g.Round(g.Gather(rois, [1, 0, 3, 2], axis=1) * float(head.spatial_scale))
    pooled = g.MaxRoiPool(features, g.Pad(cells, [0, 1, 0, 0]), pooled_shape=[head.roi_size] * 2)
    locs, logits = trace(g, second_stage, g.Flatten(pooled), (1, head.fc6.W.shape[1]))
    std, mean = (
        np.array(v, np.float32) for v in (model.loc_normalize_std, model.loc_normalize_mean)
    )
    return [rois, locs.reshape(-1, model.n_class, 4) * std + mean, logits]


def _on_pyramid(g: Graph, model: Any, x: Value, size: Value) -> list[Value]:
    rpn, head, scales = model.rpn, model.bbox_head, model.extractor.scales

    def first_stage(x: Any) -> list[Any]:
        maps = model.extractor(x)
        hidden = [F.relu(rpn.conv(h)) for h in maps]
        return [*maps, *map(rpn.loc, hidden), *map(rpn.conf, hidden)]

    def second_stage(pooled: Any) -> list[Any]:
        h = F.relu(head.fc2(F.relu(head.fc1(pooled))))
        return [head.loc(h), head.conf(h)]

    values, n = trace(g, first_stage, x, (1, 3, 2 * model.stride, 2 * model.stride)), len(scales)
    proposals, scores = [], []
    for level, first_cell in enumerate(rpn.anchors([(1, 1)] * n)):
        rois = _proposals(g, first_cell, 1 / scales[level], values[n + level], size)
        score, best = g.top(_rows(g, values[2 * n + level], 1).reshape(-1), rpn._test_nms_limit_pre)
        rois, _, score = boxes.without_empty(g, rois[best], best, score)
        keep = boxes.suppress(g, rois, score, rpn._nms_thresh, rpn._test_nms_limit_post)
        proposals.append(rois[keep])
        scores.append(score[keep])
    rois = g.Concat(*proposals, axis=0)[
        g.top(g.Concat(*scores, axis=0), rpn._test_nms_limit_post)[1]
    ]

    relative = g.Sqrt(boxes.area(g, boxes.extent(rois))) / float(head._canonical_scale) + 1e-6
    levels = g.Floor(g.Log(relative) / float(np.log(2))) + float(head._canonical_level)
    levels, chosen, pooled = g.Clip(levels, 0.0, float(n - 2)), [], []
    for level in range(n - 1):
        rows = g.Equal(levels, float(level)).positions()
        chosen.append(rois[rows])
        pooled.append(
            g.RoiAlign(
                values[level],
                g.Gather(chosen[-1], [1, 0, 3, 2], axis=1),
                rows * 0,
                coordinate_transformation_mode="output_half_pixel",
                output_height=head._roi_size,
                output_width=head._roi_size,
                sampling_ratio=head._roi_sample_ratio,
                spatial_scale=float(scales[level]),
            )
        )
    locs, logits = trace(
        g, second_stage, g.Flatten(g.Concat(*pooled, axis=0)), (1, head.fc1.W.shape[1])
    )
    offsets = locs.reshape(-1, len(head.conf.W), 4) * np.repeat(head.std, 2).astype(np.float32)
    return [g.Concat(*chosen, axis=0), offsets, logits]


def _rows(g: Graph, predictions: Value, width: int) -> Value:
    """A map of predictions as one row an anchor."""
    return g.Transpose(predictions, perm=[0, 2, 3, 1]).reshape(-1, width)


def _proposals(g: Graph, first_cell: np.ndarray, stride: float, locs: Value, size: Value) -> Value:
    grid = g.Shape(locs).astype(np.float32)
    step = float(stride)
    down = g.Range(0.0, grid[2], 1.0).reshape(-1, 1, 1, 1) * [step, 0.0, step, 0.0]
    across = g.Range(0.0, grid[3], 1.0).reshape(1, -1, 1, 1) * [0.0, step, 0.0, step]
    anchors = (down + across + first_cell.astype(np.float32)).reshape(-1, 4)
    return boxes.clip(g, boxes.decode(g, anchors, _rows(g, locs, 4)), size)
