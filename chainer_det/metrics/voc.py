"""Pascal VOC's average precision, as ChainerCV computes it."""

from collections.abc import Sequence

import numpy as np
from chainercv.evaluations import calc_detection_voc_ap, calc_detection_voc_prec_rec

from chainer_det.metrics.inputs import Detections, Truth


def voc_average_precision(
    truths: Sequence[Truth],
    detections: Sequence[Detections],
    n_classes: int,
    use_07_metric: bool = False,
    iou_thresh: float = 0.5,
) -> np.ndarray:
    """Each class's AP; NaN for one without boxes. Difficult and crowd boxes do not count."""
    ap = np.full(n_classes, np.nan)
    if any(len(truth.bbox) for truth in truths):
        with np.errstate(invalid="ignore"):
            curves = calc_detection_voc_prec_rec(
                *zip(*detections),
                [truth.bbox for truth in truths],
                [truth.label for truth in truths],
                [truth.difficult | truth.crowd for truth in truths],
                iou_thresh,
            )
        scored = calc_detection_voc_ap(*curves, use_07_metric)
        ap[: len(scored)] = scored
    return ap


def mean_of_known(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else float("nan")
