"""Records, inside a weights file or a snapshot, which training made it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from chainer_det.data.seen import ROW, SeenImages
from chainer_det.models.weights import npz
from chainer_det.runs import migrate
from chainer_det.structures.threshold import Threshold

READING_KEYS = ("exif", "pixel_range", "alpha", "always_turn_tiff")
_MAX_NAMES = 60_000  # This many bytes of class names fit into a ZIP comment.


@dataclass(frozen=True)
class Provenance:
    """Describes a training. It is stored inside the file, so it goes wherever the weights go."""

    label_names: Sequence[str] = ()
    config: Mapping[str, Any] = field(default_factory=dict)  # See `settings_to_predict`.
    iteration: int | None = None
    finished: bool | None = None  # This is known only for a run's last weights.
    threshold: Threshold | None = None
    seen: SeenImages | None = None

    def to_bytes(self) -> bytes:
        facts = {**vars(self), "config": migrate.stamped(self.config)}
        facts["seen"] = self.seen and self.seen.holdouts
        return json.dumps(facts).encode() + b"\n" + (self.seen.rows.tobytes() if self.seen else b"")

    @classmethod
    def read(cls, path: Path) -> "Provenance | None":
        """Read the record from a file, or return None if the file has none."""
        if (attachment := npz.read_attachment(path)) is None:
            return None
        text, _, rows = attachment.partition(b"\n")
        facts = json.loads(text)
        migrate.upgrade_config(facts["config"], path, is_saved=True)
        if (holdouts := facts.pop("seen")) is not None:
            facts["seen"] = SeenImages(np.frombuffer(rows, ROW), holdouts)
        if saved := facts["threshold"]:
            value, by_label, *_ = saved if isinstance(saved, list) else (saved, ())
            facts["threshold"] = Threshold(value, tuple(by_label))
        return cls(**facts)


def settings_to_predict(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a saved config that weights need. It names no file of the user's data."""
    model = {key: value for key, value in config["model"].items() if key != "pretrained"}
    data = {key: config["data"][key] for key in READING_KEYS if key in config["data"]}
    task = {"task": config["task"]} if config.get("task") else {}
    return {"model": model, "tiles": config.get("tiles"), "data": data, **task}


def write_weights(path: Path, arrays: npz.Arrays, provenance: Provenance) -> None:
    npz.require_finite(arrays, path)
    metadata: dict[str, Any] = {"weights_format": migrate.WEIGHTS_FORMAT}
    if len(json.dumps(names := list(provenance.label_names))) < _MAX_NAMES:
        metadata["label_names"] = names
    npz.write_npz(path, arrays, metadata, provenance.to_bytes())
