"""Write a run's detector as one ONNX file, and check it in ONNX Runtime."""

import argparse
from pathlib import Path

from chainer_det.commands import shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument("--out", metavar="FILE", type=Path, required=True)
    shared.add_threshold(parser)
    parser.add_argument(
        "--size",
        metavar="HxW",
        type=shared.size,
        help="fix the size of the image, for runtimes that need that",
    )
    shared.add_insize(parser)
    parser.add_argument("--image", type=Path, help="check on this image, besides generated ones")


def run(args: argparse.Namespace) -> None:
    from chainer_det.inference.export import export

    threshold, size = args.threshold, args.size
    size = (size, size) if isinstance(size, int) else size
    print(export(Path(args.run), args.weights, args.out, threshold, args.image, args.insize, size))
