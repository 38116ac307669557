"""Score a run and write its report, compare runs, or score a file of detections."""

import argparse
import logging
import os
from pathlib import Path
from typing import Any

from chainer_det.commands import shared
from chainer_det.errors import RunError, UserError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument(
        "more", metavar="RUN|KEY=VALUE", nargs="*", default=[], help="more runs, and overrides"
    )
    shared.add_json(parser)
    parser.add_argument("--split", choices=("valid", "test", "train"), default="valid")
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="write report.html and detections.json here"
    )
    parser.add_argument(
        "--detections",
        metavar="FILE",
        type=Path,
        help="score this COCO results file; RUN may then be a config",
    )


def run(args: argparse.Namespace) -> None:
    from chainer_det.inference import report, scoring
    from chainer_det.inference.results import write_results

    overrides = [text for text in args.more if "=" in text and not os.path.isdir(text)]
    runs = [args.run, *(text for text in args.more if text not in overrides)]
    if len(runs) > 1:
        return _compare(args, runs, overrides)
    result: Any
    if args.detections:
        result = scoring.evaluate_file(args.run, overrides, args.detections, args.split)
    else:
        result = scoring.evaluate(Path(args.run), overrides, args.weights, args.split)
    if not isinstance(result, scoring.Evaluation):
        if result is not None and args.json:
            shared.print_json(args, result)
        elif result is not None:
            print(shared.table(list(result.items())))
        return None
    if args.json:
        shared.print_json(args, result.scores)
    else:
        print(shared.table(report.score_rows(result.scores)))
        print(report.describe_threshold(result.scores["best_f1"]))
    if args.out and not args.detections:
        print(f"Wrote {write_results(args.out, list(result.results()))}.")
    if args.out or not args.detections:
        title = f"{args.detections or args.run} on data.{args.split}"
        log = [] if args.detections else scoring.read_log(Path(args.run))
        try:
            print(f"Wrote {report.write_report(result, title, log, args.out or Path(args.run))}.")
        except RunError as error:
            if args.out:
                raise
            logger.warning(f"{error} Choose a folder with --out.")
    return None


def _compare(args: argparse.Namespace, runs: list[str], overrides: list[str]) -> None:
    from chainer_det.config.tree import differing_values, shown
    from chainer_det.inference import scoring
    from chainer_det.inference.detector import saved_tree

    if args.detections or args.out:
        raise UserError("--detections and --out take one run")
    settings = differing_values([saved_tree(Path(run), overrides) for run in runs])
    results = [scoring.evaluate(Path(run), overrides, args.weights, args.split) for run in runs]
    if results[0] is None:
        return
    scores: list[Any] = [getattr(result, "scores", result) for result in results]
    if any(key.startswith(f"data.{args.split}") for key in settings):
        logger.warning(f"data.{args.split} differs, so these scores are not on the same images.")
    if args.json:
        own = [{key: values[i] for key, values in settings.items()} for i in range(len(runs))]
        shared.print_json(
            args, [{"run": r, **s, "config": c} for r, s, c in zip(runs, scores, own)]
        )
        return
    titles = {"map": "VOC mAP", "ap50": "AP50", "ap": "AP", "accuracy": "accuracy", "loss": "loss"}
    rows = [[title, *(s.get(key) for s in scores)] for key, title in titles.items()]
    for name in dict.fromkeys(name for s in scores for name in s.get("classes", ())):
        rows.append(
            [f"AP of {name}", *(s.get("classes", {}).get(name, {}).get("ap") for s in scores)]
        )
    rows = [row for row in rows if any(value is not None for value in row[1:])]
    for key, values in settings.items():
        rows.append(
            [key, *(text if len(text) < 50 else f"...{text[-46:]}" for text in map(shown, values))]
        )
    print(shared.table([["", *runs], *rows]))
