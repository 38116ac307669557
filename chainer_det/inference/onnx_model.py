"""Runs an export in ONNX Runtime, as a model like any other."""

import copy
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import cv2
import msgspec
import numpy as np

from chainer_det.data.images import DEFAULT_RULE, ImageRule, to_chw
from chainer_det.data.tiles import Tiles
from chainer_det.errors import UserError, import_extra
from chainer_det.files import sha256_of
from chainer_det.models.detector_model import DetectorModel
from chainer_det.onnx import threshold
from chainer_det.registry import FAMILIES
from chainer_det.runs import migrate
from chainer_det.runs.stored_run import StoredRun
from chainer_det.structures.affine import Affine
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import Prediction
from chainer_det.structures.threshold import Threshold
from chainer_det.tasks.base import Task
from chainer_det.tasks.boxes import BOXES
from chainer_det.tasks.class_masks import CLASS_MASKS

if TYPE_CHECKING:
    from onnx import ModelProto

INPUT = "image"


class Metadata(msgspec.Struct):
    """Describes an export. The file stores each field as JSON, under its name."""

    label_names: list[str]
    format_version: int
    category_ids: dict[str, int | str] = {}
    tasks: dict[str, dict[str, Any]] = {}  # The settings of each task, by its name.
    tiles: Tiles | None = None
    reading: ImageRule = DEFAULT_RULE
    lowest_score: float = DetectorModel.lowest_score
    detection_limit: int | None = None
    sharing_labels: list[tuple[int, int]] | None = None
    common_threshold: float | None = None  # It is set if the classes have their own thresholds.
    weights: tuple[str, str] | None = None  # Their file's relative path, and its SHA-256.

    def write(self, model: "ModelProto") -> None:
        for key, value in msgspec.structs.asdict(self).items():
            if value is not None:
                model.metadata_props.add(key=key, value=msgspec.json.encode(value).decode())

    @classmethod
    def of(cls, model: "ModelProto") -> "Metadata":
        known = (entry for entry in model.metadata_props if entry.key in cls.__struct_fields__)
        return msgspec.convert({entry.key: json.loads(entry.value) for entry in known}, cls)


def is_export(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".onnx" and not Path(path).is_dir()


def read_export(path: Path) -> "ModelProto":
    onnx = import_extra("onnx", "onnx")
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_from_string(path.read_bytes())
        version = Metadata.of(model).format_version
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    except (DecodeError, ValueError) as error:
        raise UserError(f"{path} is damaged, or `export` did not write it: {error}") from error
    migrate.require_known_format(path, version, migrate.EXPORT_FORMAT)
    return model


def weights_reference(weights: Path, export: Path) -> tuple[str, str] | None:
    """Returns how the export finds its run again. It never names a folder above the project."""
    weights = weights.resolve()
    for base in (export.resolve().parent, Path.cwd()):
        if weights.is_relative_to(base):
            return weights.relative_to(base).as_posix(), sha256_of(weights)
    return None


def exported_weights(metadata: Metadata, export: Path) -> StoredRun | None:
    """Opens the weights that were exported, if they are still there and unchanged."""
    if metadata.weights:
        name, digest = metadata.weights
        for file in (export.parent / name, Path(name)):
            if file.is_file() and sha256_of(file) == digest:
                return StoredRun.open(file)
    return None


class OnnxModel(DetectorModel):
    """Runs the file's own graph on the CPU. Only the threshold can differ from the file's."""

    def __init__(self, model: "ModelProto", n_threads: int) -> None:
        super().__init__()
        runtime, model = import_extra("onnxruntime", "onnx"), copy.deepcopy(model)
        self.metadata, self._constants = Metadata.of(model), threshold.make_inputs(model)
        (lowest,) = self._constants.get(threshold.SCORE_THRESH, np.zeros(1)).tolist()
        by_label = tuple(self._constants.get(threshold.CLASS_THRESH, np.zeros(0)).tolist())
        common = self.metadata.common_threshold or lowest
        self.own_threshold = Threshold(common, by_label, "from the export")
        self.sure_score, self.lowest_score = self.own_threshold.lowest, self.metadata.lowest_score
        self.max_detections = self.metadata.detection_limit
        self.sharing_labels = self.metadata.sharing_labels
        self._outputs = [output.name for output in model.graph.output]
        self.tasks = self._tasks()
        _, height, width = (
            axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim
        )
        self._size = (height, width) if height else None
        options = runtime.SessionOptions()
        options.intra_op_num_threads = n_threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle threads sleep.
        self._session = runtime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        self.use_preset("visualize")

    def _tasks(self) -> tuple[Task, ...]:
        """Builds the tasks that the metadata names, or else those that the graph shows."""
        kinds = {kind.name: kind for family in FAMILIES for kind in family.tasks}
        named = tuple(kinds[name].from_json(own) for name, own in self.metadata.tasks.items())
        has_boxes, has_mask = bool(self._constants), "mask" in self._outputs
        return named or (BOXES,) * has_boxes + (CLASS_MASKS,) * has_mask

    def inputs(self, image: Array) -> dict[str, Array]:
        """Returns the graph's inputs for an HWC image. A file of a fixed size gets it resized."""
        if self._size and image.shape[:2] != self._size:
            image = cv2.resize(np.ascontiguousarray(image, np.float32), self._size[::-1])
        inputs = {INPUT: np.ascontiguousarray(to_chw(image))}
        return inputs | {k: np.full_like(v, self.score_thresh) for k, v in self._constants.items()}

    def outputs(self, image: Array) -> dict[str, Array]:
        return dict(zip(self._outputs, self._session.run(None, self.inputs(image))))

    def detect(self, images: Iterable[Array]) -> list[Prediction]:
        return list(map(self._detect, images))

    def _detect(self, image: Array) -> Prediction:
        outputs, found = self.outputs(image), Prediction()
        for task in self.tasks:
            found = task.exported(found, outputs, len(self.metadata.label_names))
        if self._size is None:
            return found
        size, mask = image.shape[:2], found.class_mask
        if mask is not None:
            mask = cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        objects = found.instances.transformed(Affine.scale(np.divide(size, self._size)))
        return replace(found, instances=objects, class_mask=mask)

    def set_input_size(self, size: int | Size) -> NoReturn:
        raise UserError("an export keeps its input size; export the run again with --insize")

    def check_pretrained(self, source: str | Path) -> NoReturn:
        raise UserError("an export holds its own weights; export the run again with --weights")

    def load_pretrained(self, source: str | Path, label_names: Sequence[str] | None = None) -> None:
        self.check_pretrained(source)
