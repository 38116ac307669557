"""Score a run on its validation data."""

import argparse
from pathlib import Path

from chainer_det.commands import shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    shared.add_overrides(parser)
    shared.add_json(parser)
    parser.add_argument("--split", choices=("valid", "test", "train"), default="valid")
    parser.add_argument("--out", metavar="DIR", type=Path, help="write detections.json here")


def run(args: argparse.Namespace) -> None:
    from chainer_det.inference.results import write_results
    from chainer_det.inference.scoring import evaluate

    evaluation = evaluate(Path(args.run), args.overrides, args.weights, args.split)
    if evaluation is None:
        return
    scores = evaluation.scores
    if args.out:
        print(f"Wrote {write_results(args.out, list(evaluation.results))}.")
    if args.json:
        shared.print_json(args, scores)
        return
    classes = scores["classes"]
    n_boxes = sum(row["boxes"] for row in classes.values())
    rows = [
        ("class", "boxes", "VOC AP", "AP50", "AP"),
        *((name, *row.values()) for name, row in classes.items()),
        (f"all ({scores['images']} images)", n_boxes, scores["map"], scores["ap50"], scores["ap"]),
    ]
    print(shared.table(rows))
