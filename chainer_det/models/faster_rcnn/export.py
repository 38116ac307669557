"""Builds Faster R-CNN's `detect` as an ONNX graph."""

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainer_det.models.faster_rcnn.prediction import TwoStagePrediction
from chainer_det.models.faster_rcnn.vgg import FasterRCNNVGG16
from chainer_det.onnx import boxes
from chainer_det.onnx.graph import Graph, Value
from chainer_det.onnx.images import network_input, pad_to
from chainer_det.onnx.tracing import trace


def onnx_graph(g: Graph, model: TwoStagePrediction, image: Value) -> list[Value]:
    original = g.Shape(image, start=1)
    sides = original.astype(np.float64)
    # Two pairs are divided at once, since OpenVINO gets the minimum of two quotients wrong.
    ordered = g.Concat(g.ReduceMin(original), g.ReduceMax(original), axis=0).astype(np.float64)
    scale = g.ReduceMin(g.Div(np.array([model.min_size, model.max_size], np.float64), ordered))
    size = g.Max((sides * scale).astype(np.int64), 1)
    padded = (size + (model.stride - 1)) / model.stride * model.stride
    x = pad_to(g, network_input(g, image, size, model.mean), size, padded)
    if isinstance(model, FasterRCNNVGG16):
        rois, offsets, logits = _on_one_map(g, model, x, padded, scale.astype(np.float32))
    else:
        rois, offsets, logits = _on_pyramid(g, model, x, padded)
    rois = rois * (boxes.for_both_corners(g, original) / boxes.for_both_corners(g, size))
    by_class = g.Slice(g.Transpose(offsets, perm=[1, 0, 2]), [1], [1 << 30], [0])
    bbox = boxes.clip(g, boxes.decode(g, rois, by_class), original)
    scores = boxes.class_scores(g, logits)
    found = boxes.select_detections(g, bbox, scores, *model.selection())
    return boxes.without_empty(g, *found)


def _on_one_map(
    g: Graph, model: FasterRCNNVGG16, x: Value, size: Value, scale: Value
) -> list[Value]:
    rpn, head, limits = model.rpn, model.head, model.rpn.proposal_layer

    def first_stage(x: Variable) -> list[Variable]:
        features = model.extractor(x)
        h = F.relu(rpn.conv1(features))
        return [features, rpn.loc(h), rpn.score(h)]

    def second_stage(pooled: Variable) -> list[Variable]:
        h = F.relu(head.fc7(F.relu(head.fc6(pooled))))
        return [head.cls_loc(h), head.score(h)]

    features, locs, logits = trace(g, first_stage, x, (1, 3, 32, 32))
    rois = _proposals(g, rpn.anchor_base, rpn.feat_stride, locs, size)
    large = g.GreaterOrEqual(
        boxes.shortest_side(g, rois), scale * float(limits.min_size)
    ).positions()
    _, best = g.top(g.Gather(boxes.rows(g, logits, 2), 1, axis=1)[large], limits.n_test_pre_nms)
    rois = rois[large][best]
    rois = rois[boxes.suppress(g, rois, limits.nms_thresh, limits.n_test_post_nms)]
    # The corners are rounded here, because ONNX Runtime would round halves another way.
    cells = g.Round(g.Gather(rois, [1, 0, 3, 2], axis=1) * float(head.spatial_scale))
    pooled = g.MaxRoiPool(features, g.Pad(cells, [0, 1, 0, 0]), pooled_shape=[head.roi_size] * 2)
    locs, logits = trace(g, second_stage, g.Flatten(pooled), (1, head.fc6.W.shape[1]))
    std, mean = (
        np.array(v, np.float32) for v in (model.loc_normalize_std, model.loc_normalize_mean)
    )
    return [rois, locs.reshape(-1, model.n_class, 4) * std + mean, logits]


def _on_pyramid(g: Graph, model: TwoStagePrediction, x: Value, size: Value) -> list[Value]:
    rpn, head, scales = model.rpn, model.bbox_head, model.extractor.scales

    def first_stage(x: Variable) -> list[Variable]:
        maps = model.extractor(x)
        hidden = [F.relu(rpn.conv(h)) for h in maps]
        return [*maps, *map(rpn.loc, hidden), *map(rpn.conf, hidden)]

    def second_stage(pooled: Variable) -> list[Variable]:
        h = F.relu(head.fc2(F.relu(head.fc1(pooled))))
        return [head.loc(h), head.conf(h)]

    values, n = trace(g, first_stage, x, (1, 3, 2 * model.stride, 2 * model.stride)), len(scales)
    proposals, scores = [], []
    for level, first_cell in enumerate(rpn.anchors([(1, 1)] * n)):
        rois = _proposals(g, first_cell, 1 / scales[level], values[n + level], size)
        score, best = g.top(
            boxes.rows(g, values[2 * n + level], 1).reshape(-1), rpn._test_nms_limit_pre
        )
        rois, _, score = boxes.without_empty(g, rois[best], best, score)
        keep = boxes.suppress(g, rois, rpn._nms_thresh, rpn._test_nms_limit_post)
        # OpenCV drops the axis of a single position, so rows are reshaped here and below.
        proposals.append(rois[keep].reshape(-1, 4))
        scores.append(score[keep].reshape(-1))
    rois = g.Concat(*proposals, axis=0)[
        g.top(g.Concat(*scores, axis=0), rpn._test_nms_limit_post)[1]
    ]

    relative = g.Sqrt(boxes.area(g, boxes.extent(rois))) / float(head._canonical_scale) + 1e-6
    levels = g.Floor(g.Log(relative) / float(np.log(2))) + float(head._canonical_level)
    levels, chosen, pooled = g.Clip(levels, 0.0, float(n - 2)), [], []
    for level in range(n - 1):
        rows = g.Equal(levels, float(level)).positions()
        chosen.append(rois[rows].reshape(-1, 4))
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


def _proposals(g: Graph, first_cell: np.ndarray, stride: float, locs: Value, size: Value) -> Value:
    anchors = boxes.shifted(g, first_cell, stride, locs)
    return boxes.clip(g, boxes.decode(g, anchors, boxes.rows(g, locs, 4)), size)
