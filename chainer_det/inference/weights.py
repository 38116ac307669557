"""Loads the weights of a whole detector, from any file or name that a model can load."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import chainer
from chainercv.datasets import coco_bbox_label_names, voc_bbox_label_names

from chainer_det.errors import UserError, errors_at, listing
from chainer_det.models.detector_model import DetectorModel
from chainer_det.models.weights import npz, timm
from chainer_det.models.weights.fitting import load_whole, shape_lazy_arrays
from chainer_det.runs.stored_run import StoredRun

# The names for `pretrained`, and those under which ChainerCV and Darknet publish their files.
_PUBLISHED = {
    r"voc07(12)?|.+_voc07(12)?_(converted|trained)_.+|yolo(v2)?-voc\.weights": voc_bbox_label_names,
    r"coco|.+_coco_(converted|trained)_.+|yolov3\.weights": coco_bbox_label_names,
}
_UNLOADED = 60000.0  # No trained parameter has this value, and half precision can hold it.


@dataclass(frozen=True)
class Weights:
    source: str | Path
    stored: StoredRun | None = None  # None if only the model's `load_pretrained` reads `source`.

    @property
    def label_names(self) -> Sequence[str] | None:
        return self.stored.label_names if self.stored else None

    @classmethod
    def at(cls, source: str | Path) -> "Weights":
        path = Path(source)
        if path.is_file() and not npz.is_npz(path) and path.suffix != ".safetensors":
            return cls(path)
        if not path.exists() and source in ("voc07", "voc0712", "coco"):
            return cls(source)
        stored = StoredRun.open(path)
        return cls(stored.file, stored)

    @classmethod
    def of_config(cls, config: Path, weights: str | Path, own: str | None) -> "Weights":
        """Choose the weights for a config. `own` is its `weights` or `pretrained`."""
        if weights not in ("last", "best"):
            return cls.at(weights)
        if weights == "last" and own and own != "imagenet" and not timm.is_timm(own):
            return cls.at(own)
        problem = "is a config, not a run folder"
        if own and weights == "last":
            problem = f"starts from {own}, which is only a backbone"
        raise UserError(f"{config} {problem}; give a trained detector with --weights FILE")

    def published_names(self) -> Sequence[str] | None:
        name = Path(self.source).name
        return next((names for key, names in _PUBLISHED.items() if re.fullmatch(key, name)), None)

    def load_into(self, model: chainer.Link, label_names: Sequence[str]) -> None:
        """Raise `UserError` if any parameter would keep its random values."""
        if self.stored is None and isinstance(model, DetectorModel):
            return self._load_pretrained(model, label_names)
        arrays = npz.read_npz(Path(self.source)) if self.stored is None else self.stored.arrays
        with errors_at(self.source):
            shape_lazy_arrays(model, arrays)
            load_whole(model, arrays)

    def _load_pretrained(self, model: DetectorModel, label_names: Sequence[str]) -> None:
        parameters = {name[1:]: p for name, p in model.namedparams() if p.array is not None}
        for parameter in parameters.values():
            parameter.array.fill(_UNLOADED)
        model.load_pretrained(self.source, label_names)
        if unloaded := [name for name, p in parameters.items() if (p.array == _UNLOADED).any()]:
            raise UserError(
                f"{self.source} is not a whole detector for {listing(label_names)}: it has no "
                f"values for some or all of {listing(unloaded)}. Train from it first."
            )
