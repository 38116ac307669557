"""Draw a run's detections on images and videos, and write them as JSON."""

import argparse
from pathlib import Path

from chainer_det.commands import shared
from chainer_det.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("inputs", metavar="FILE_OR_FOLDER", nargs="+", type=Path)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True)
    parser.add_argument(
        "--threshold", type=float, default=0.5, help="the lowest score (default 0.5)"
    )
    parser.add_argument(
        "--device", default="auto", help="auto (the default), cpu or a GPU's number"
    )


def run(args: argparse.Namespace) -> None:
    from chainer_det.inference.detector import load_detector
    from chainer_det.inference.prediction import Prediction, plan_pictures
    from chainer_det.inference.results import write_results

    if not 0 <= args.threshold <= 1:
        raise UserError(f"--threshold must be between 0 and 1, got {args.threshold}")
    pictures = plan_pictures(args.inputs, args.out)
    detector = load_detector(args.run, args.weights, args.device)
    if not hasattr(detector.model, "predict"):
        raise UserError(f"{args.run}: the model {type(detector.model).__name__} has no `predict`")
    detector.score_thresh = args.threshold
    prediction = Prediction(detector, args.threshold)
    prediction.run(pictures)
    if not prediction.n_images:
        raise UserError("no image could be read")
    skipped = f" ({prediction.n_unreadable} could not be read)" * bool(prediction.n_unreadable)
    print(
        f"Found {len(prediction.rows)} objects in {prediction.n_images} images{skipped}. "
        f"The pictures are beside {write_results(args.out, prediction.rows)}."
    )
