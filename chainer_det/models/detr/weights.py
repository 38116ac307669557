"""Loads DETR's weights as the `transformers` library saves them, and lists their classes."""

import re
from pathlib import Path

import chainer
from chainercv.datasets import coco_bbox_label_names

from chainer_det.errors import UserError, listing
from chainer_det.models.backbones.base import load_backbone_weights
from chainer_det.models.weights import timm
from chainer_det.models.weights.fitting import assign
from chainer_det.models.weights.npz import arrays_of

PUBLISHED = {"coco": "facebook/detr-resnet-50"}
N_LOGITS = 92  # DETR has a logit for each id from 0 to 90, and a last one for "no object".
_UNUSED_IDS = {0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
COCO_IDS = dict(zip(coco_bbox_label_names, sorted({*range(91)} - _UNUSED_IDS), strict=True))

# These substitutions turn our name of an array into the published one.
_RENAMES = (
    (r"/(W|gamma)$", "/weight"),
    (r"/(b|beta)$", "/bias"),
    (r"^transformer/queries", "model/query_position_embeddings/weight"),
    (r"^transformer/layernorm", "model/decoder/layernorm"),
    (r"^transformer/(\w+)", r"model/\1/layers"),
    (r"^input_projection", "model/input_projection"),
    (r"^classes", "class_labels_classifier"),
    (r"^boxes", "bbox_predictor/layers"),
    (r"/", "."),
)


def load_weights(model: chainer.Chain, source: str | Path) -> None:
    """Load the weights from `source`: a repository on Hugging Face, or a safetensors file."""
    theirs = {k: a for k, a in timm.read_timm(source).items() if ".backbone." not in k}
    ours = {path: a for path, a in arrays_of(model).items() if not path.startswith("backbone/")}
    names = {path: _published_name(path) for path in ours}
    wanted = {(names[path], array.shape) for path, array in ours.items()}
    if unfit := wanted ^ {(name, array.shape) for name, array in theirs.items()}:
        shown = listing(sorted({name for name, _ in unfit}))
        raise UserError(f"{source} is not a DETR of this size for COCO's classes: see {shown}")
    assign(model, {path: theirs[name] for path, name in names.items()})
    load_backbone_weights(model.backbone, source)


def _published_name(path: str) -> str:
    for pattern, replacement in _RENAMES:
        path = re.sub(pattern, replacement, path)
    return path
