"""Makes a pyramid's proposals as ChainerCV does, but waits for a GPU once, not dozens of times."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace

import chainer
import numpy as np
from chainer.backends.cuda import to_cpu
from chainercv.links.model import fpn

from chainer_det.kernels.cpu.boxes import suppress
from chainer_det.models import decoding
from chainer_det.structures.boxes import Array, Size, clip_boxes


@functools.lru_cache(maxsize=16)
def host_anchors(rpn: fpn.RPN, grids: tuple[Size, ...]) -> list[Array]:
    return fpn.RPN.anchors(_on_host(rpn, "_anchor_ratios", "_anchor_size", "_scales"), grids)


def by_level(head: fpn.BboxHead, rois: Array) -> list[Array]:
    """Return, for each level, the positions of the RoIs that are pooled from it."""
    settings = _on_host(head, "_canonical_scale", "_canonical_level", "_scales")
    return fpn.BboxHead.distribute(settings, rois, np.arange(len(rois)))[1]


def propose(
    rpn: fpn.RPN,
    locs: Sequence[chainer.Variable],
    logits: Sequence[chainer.Variable],
    levels: Sequence[Array],
    size: Size,
) -> list[Array]:
    """Return each image's proposals. The device picks the best anchors; the host does the rest."""
    phase, xp = "train" if chainer.config.train else "test", rpn.xp
    n_before, n_after = (getattr(rpn, f"_{phase}_nms_limit_{when}") for when in ("pre", "post"))
    images, tables = xp.arange(len(locs[0]))[:, None], []
    for loc, logit in zip(locs, logits):
        best = xp.argsort(-logit.array, axis=1)[:, :n_before]
        columns = (loc.array[images, best], logit.array[images, best], best.astype(np.float32))
        tables.append(xp.dstack(columns))
    ends = np.cumsum([table.shape[1] for table in tables])
    proposals = []
    for rows in to_cpu(xp.concatenate(tables, axis=1)):
        rois, scores = [], []
        for table, anchors in zip(np.split(rows, ends[:-1]), levels):
            decoded = decoding.decode(anchors[table[:, 5].astype(int)], table[:, :4])
            bbox, has_area = clip_boxes(decoded, size)
            keep = np.flatnonzero(has_area)[suppress(bbox[has_area], rpn._nms_thresh, n_after)]
            rois.append(bbox[keep])
            scores.append(table[keep, 4])
        proposals.append(np.vstack(rois)[np.argsort(-np.concatenate(scores))[:n_after]])
    return proposals


def _on_host(link: chainer.Link, *names: str) -> SimpleNamespace:
    """Return a stand-in for `link`, so that ChainerCV's methods compute on the host."""
    return SimpleNamespace(xp=np, **{name: getattr(link, name) for name in names})
