"""The heads that give each box a shape, with one file for each."""

from collections.abc import Mapping
from typing import Any

from chainer_det.models.anchor_free.heads.base import Features, ShapeHead
from chainer_det.models.anchor_free.heads.instance_masks import InstanceMaskHead
from chainer_det.models.anchor_free.heads.keypoints import KeypointHead
from chainer_det.models.anchor_free.heads.rotated_boxes import RotatedBoxHead
from chainer_det.tasks.instance_masks import InstanceMasks
from chainer_det.tasks.keypoints import KeypointSettings, KeypointTask
from chainer_det.tasks.rotated_boxes import RotatedBoxes

# Data that suits several is told of the first.
TASKS = (KeypointTask, RotatedBoxes, InstanceMasks)


def head_for(task: str, features: Features, keypoints: Mapping[str, Any]) -> ShapeHead:
    if task == KeypointTask.name:
        return KeypointHead(KeypointTask(KeypointSettings(**keypoints)), features)
    if task == RotatedBoxes.name:
        return RotatedBoxHead(features)
    if task == InstanceMasks.name:
        return InstanceMaskHead(features)
    raise ValueError(f"there is no head for the task {task!r}")
