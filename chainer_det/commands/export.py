"""Write a run's detector as one ONNX file, and check it in ONNX Runtime."""

import argparse
from pathlib import Path

from chainer_det.commands import shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    shared.add_overrides(parser)
    parser.add_argument("--out", metavar="FILE", type=Path, required=True)
    shared.add_threshold(parser)
    parser.add_argument(
        "--int8",
        action="store_true",
        help="compute in 8 bits, and print the size, the speed and the scores before and after",
    )
    parser.add_argument(
        "--size",
        metavar="HxW",
        type=shared.size,
        help="fix the size of the image, for runtimes that need that",
    )
    shared.add_insize(parser)
    parser.add_argument("--image", type=Path, help="check on this image, besides generated ones")


def run(args: argparse.Namespace) -> None:
    from chainer_det.reports.export import export

    names = ("weights", "threshold", "int8", "size", "insize", "image", "overrides")
    written = export(Path(args.run), args.out, **{name: getattr(args, name) for name in names})
    print(written.summary)
