"""Draw a run's detections on images and videos, and write them as JSON or as a dataset."""

import argparse
import contextlib
import signal
import sys
from pathlib import Path

from chainer_det.commands import shared
from chainer_det.errors import UserError

MASKS = "masks"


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
    parser.add_argument(
        "--pictures",
        metavar="DIR",
        type=Path,
        help="where pictures and masks go: by default --out, and with --format nowhere",
    )
    parser.add_argument("--no-pictures", action="store_true", help="draw nothing")
    shared.add_insize(parser)
    shared.add_tile(parser)
    parser.add_argument(
        "--device", default="auto", help="auto (the default), cpu or a GPU's number"
    )


def run(args: argparse.Namespace) -> int:
    from chainer_det.inference.loading import load_detector
    from chainer_det.inference.prediction import PredictRun
    from chainer_det.inference.prediction_files import find_media, plan_pictures
    from chainer_det.inference.sinks import claim_dataset
    from chainer_det.inference.sinks import detections_file as results
    from chainer_det.inference.thresholds import require_valid
    from chainer_det.outputs import Outputs
    from chainer_det.tasks.boxes import BOXES

    require_valid(args.threshold, "--threshold")
    outputs, results_path = Outputs("predict"), args.out / results.FILENAME
    outputs.claim(results_path)
    drawn = args.pictures or (None if args.format else args.out)
    if args.format and drawn and drawn.resolve().is_relative_to(args.out.resolve()):
        raise UserError(
            f"--pictures {drawn} lies in the dataset, where labelling tools would take the "
            f"pictures for its images; choose a folder outside {args.out}"
        )
    names = find_media(args.inputs, {"--out": args.out, "--pictures": drawn or args.out}, outputs)
    dataset = claim_dataset(args.format, args.out, outputs, names) if args.format else None
    pictures = plan_pictures(names, drawn, outputs) if drawn and not args.no_pictures else {}
    masks = drawn / MASKS if drawn else None
    detector = load_detector(args.run, args.weights, args.device, args.tile, args.insize)
    detector.require_predictor()
    if args.format and BOXES not in detector.tasks:
        raise UserError("--format writes a dataset of boxes, and this model predicts none")
    threshold = detector.threshold(args.threshold)
    print(threshold, flush=True)
    prediction = PredictRun(detector, threshold.value, outputs, pictures, masks, dataset)
    prediction.run(names, results_path)

    skipped = f" ({prediction.n_unreadable} could not be read)" if prediction.n_unreadable else ""
    done = f"Found {prediction.n_objects} objects in"
    if BOXES not in detector.tasks:
        done = "Segmented" if prediction.n_masks else "Classified"
    summary = f"{done} {prediction.n_images} images{skipped}. "
    if dataset:
        summary += f"{args.out} is a dataset in the {args.format} format."
    else:
        summary += f"See {results_path}."
    if pictures:
        summary += f" The pictures are in {drawn}."
    elif not drawn and not args.no_pictures:
        summary += " Add --pictures DIR for pictures and any masks."
    if prediction.n_masks:
        summary += f" The masks are in {masks}."
    if not prediction.stop.signal:
        print(summary)
        return 0
    name = signal.Signals(prediction.stop.signal).name
    with contextlib.suppress(OSError):  # The terminal or the pipe may be gone.
        print(f"Stopped by {name}; what was finished is kept. {summary}", file=sys.stderr)
    return 128 + prediction.stop.signal
