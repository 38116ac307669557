"""Chooses the writer for a dataset's format."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from chainer_det.data.formats.parsing.finding_files import files_under
from chainer_det.data.frames import Location
from chainer_det.errors import UserError
from chainer_det.inference.sinks.coco import COCOWriter
from chainer_det.inference.sinks.dataset import DatasetWriter
from chainer_det.inference.sinks.detections_file import FILENAME as RESULTS
from chainer_det.inference.sinks.labelme import LabelMeWriter
from chainer_det.inference.sinks.table import CSVWriter
from chainer_det.inference.sinks.voc import VOCWriter
from chainer_det.inference.sinks.yolo import YOLOWriter
from chainer_det.outputs import Outputs
from chainer_det.tasks.base import Task
from chainer_det.tasks.shapes import ShapeTask

WRITERS: dict[str, type[DatasetWriter]] = {
    "coco": COCOWriter,
    "voc": VOCWriter,
    "yolo": YOLOWriter,
    "csv": CSVWriter,
    "labelme": LabelMeWriter,
}

logger = logging.getLogger(__name__)


def claim_dataset(
    kind: str,
    folder: Path,
    outputs: Outputs,
    media: Mapping[Location, str],
    classes: list[str],
    tasks: Sequence[Task] = (),
) -> DatasetWriter:
    """Refuses a folder in which a tool would take other files for part of the dataset."""
    task = next((task for task in tasks if isinstance(task, ShapeTask)), None)
    writer = WRITERS[kind](folder, outputs, media, classes, task)
    if task and not writer.holds_shapes:
        able = ", ".join(name for name, other in WRITERS.items() if other.holds_shapes)
        logger.warning(
            f"--format {kind} cannot hold {task.noun}, so the dataset has only upright boxes. "
            f"These formats can: {able}."
        )
    others = {other.annotations for other in WRITERS.values()} - {DatasetWriter.image_folder}
    parts = {folder / RESULTS, *writer.parts}
    for name in files_under(folder, ("",)):
        file = folder / name
        if file in parts or file.parent in parts:
            continue
        if name.partition("/")[0] in others or outputs.is_own(file):
            raise UserError(
                f"{file} exists, and a folder holds only one dataset and no pictures; "
                "choose another --out"
            )
    for part in writer.parts:
        outputs.claim_all(part)
    return writer
