"""Draw a run's detections on images and videos, and write them as JSON or as a dataset."""

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from chainer_det.commands import shared
from chainer_det.errors import UserError

if TYPE_CHECKING:
    from chainer_det.inference.writers import DatasetWriter
    from chainer_det.outputs import Outputs

DRAWN = "drawn"  # In a dataset, the pictures are kept apart from the images.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("inputs", metavar="FILE_OR_FOLDER", nargs="+", type=Path)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True)
    shared.add_threshold(parser)
    parser.add_argument(
        "--format",
        choices=("coco", "voc", "yolo", "csv", "labelme"),
        help="also write a dataset, to correct in a labelling tool and train on",
    )
    parser.add_argument("--no-pictures", action="store_true", help="draw nothing")
    shared.add_insize(parser)
    shared.add_tile(parser)
    parser.add_argument(
        "--device", default="auto", help="auto (the default), cpu or a GPU's number"
    )


def run(args: argparse.Namespace) -> int:
    from chainer_det.inference import results
    from chainer_det.inference.detector import load_detector
    from chainer_det.inference.prediction import MASKS, Prediction
    from chainer_det.inference.prediction_files import find_media, plan_pictures
    from chainer_det.inference.thresholds import require_valid
    from chainer_det.outputs import Outputs

    require_valid(args.threshold, "--threshold")
    outputs, results_path = Outputs("predict"), args.out / results.FILENAME
    outputs.claim(results_path)
    names = find_media(args.inputs, args.out, outputs)
    dataset = _dataset_writer(args, outputs, list(names)) if args.format else None
    drawn = args.out / DRAWN if dataset else args.out
    pictures = {} if args.no_pictures else plan_pictures(names, drawn, outputs)
    detector = load_detector(args.run, args.weights, args.device, args.tile, args.insize)
    detector.require_predictor()
    threshold = detector.threshold(args.threshold)
    print(threshold, flush=True)
    prediction = Prediction(detector, threshold.value, outputs, pictures, dataset)
    prediction.run(names, results_path)

    skipped = f" ({prediction.n_unreadable} could not be read)" if prediction.n_unreadable else ""
    only_masks = prediction.n_masks and not getattr(detector.model, "predicts_boxes", True)
    done = "Segmented" if only_masks else f"Found {prediction.n_objects} objects in"
    summary = f"{done} {prediction.n_images} images{skipped}. "
    if dataset:
        summary += f"{args.out} is a dataset in the {args.format} format"
        summary += f", and the pictures are in {drawn}." if pictures else "."
    else:
        summary += (
            f"The pictures are beside {results_path}." if pictures else f"See {results_path}."
        )
    if prediction.n_masks:
        summary += f" The masks are in {args.out / MASKS}."
    if not prediction.stop.signal:
        print(summary)
        return 0
    name = signal.Signals(prediction.stop.signal).name
    with contextlib.suppress(OSError):  # The terminal or the pipe may be gone.
        print(f"Stopped by {name}; what was finished is kept. {summary}", file=sys.stderr)
    return 128 + prediction.stop.signal


def _dataset_writer(
    args: argparse.Namespace, outputs: "Outputs", files: list[Path]
) -> "DatasetWriter":
    from chainer_det.inference.writers import WRITERS

    present = os.listdir(args.out) if args.out.is_dir() else []
    for name, writer in WRITERS.items():
        if name != args.format and writer.annotations in present:
            raise UserError(
                f"{args.out / writer.annotations} exists, and a folder holds only one dataset; "
                "choose another --out"
            )
    return WRITERS[args.format](args.out, outputs, files)
