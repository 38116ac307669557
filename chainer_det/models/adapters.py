"""Fits older projects' own classes into the builder."""

import chainer

from chainer_det.config.components import import_target
from chainer_det.config.kinds import Count


def own_loss(model: chainer.Link) -> chainer.Link:
    """Uses the model as the train chain. It must return its own loss when called on a batch."""
    return model


def yolo_transform(model: chainer.Link, transform: str, batchsize: Count) -> object:
    """Builds the class `transform` as Yolo_v2_chainer does: from `model.dim` and `.anchors`."""
    kind = import_target(transform, None)[1]
    return kind(0.5, dim=model.dim, anchors=model.anchors, max_target=30, batchsize=batchsize)
