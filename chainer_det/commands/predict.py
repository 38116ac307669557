"""Draw a run's detections on images, and write them as JSON."""

import argparse
from pathlib import Path

from chainer_det.commands import shared
from chainer_det.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("inputs", metavar="IMAGE_OR_FOLDER", nargs="+", type=Path)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True)
    parser.add_argument(
        "--threshold", type=float, default=0.5, help="the lowest score (default 0.5)"
    )
    parser.add_argument(
        "--device", default="auto", help="auto (the default), cpu or a GPU's number"
    )


def run(args: argparse.Namespace) -> None:
    from chainer_det.inference.detector import load_detector
    from chainer_det.inference.prediction import plan_pictures, predict_files
    from chainer_det.inference.results import write_results

    if not 0 <= args.threshold <= 1:
        raise UserError(f"--threshold must be between 0 and 1, got {args.threshold}")
    pictures = plan_pictures(args.inputs, args.out)
    detector = load_detector(args.run, args.weights, args.device)
    detector.score_thresh = args.threshold
    rows, n_unreadable = predict_files(detector, pictures, args.threshold)
    if n_unreadable == len(pictures):
        raise UserError("no image could be read")
    skipped = f" ({n_unreadable} could not be read)" if n_unreadable else ""
    print(
        f"Found {len(rows)} objects in {len(pictures) - n_unreadable} images{skipped}. "
        f"The pictures are beside {write_results(args.out, rows)}."
    )
