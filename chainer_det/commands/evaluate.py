"""Score a run and write its report, compare runs, or score a file of detections."""

import argparse
import itertools
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from chainer_det.commands import shared
from chainer_det.errors import UserError
from chainer_det.outputs import Outputs

if TYPE_CHECKING:
    from chainer_det.reports.scored_run import ScoredRun

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument(
        "more", metavar="RUN|KEY=VALUE", nargs="*", default=[], help="more runs, and overrides"
    )
    shared.add_json(parser)
    shared.add_insize(parser)
    shared.add_tile(parser)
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
    overrides = [text for text in args.more if "=" in text and not os.path.isdir(text)]
    runs = [args.run, *(text for text in args.more if text not in overrides)]
    if args.tile is not None:
        overrides.append(f"tiles={args.tile or 'null'}")
    if len(runs) > 1:
        _compare(args, runs, overrides)
    else:
        _evaluate(args, overrides)


def _evaluate(args: argparse.Namespace, overrides: list[str]) -> None:
    from chainer_det.inference.sinks import detections_file as results
    from chainer_det.reports import report, scoring

    outputs = Outputs("eval")
    report_path = _claim_report(args, outputs)
    results_path = args.out / results.FILENAME if args.out and not args.detections else None
    if results_path:
        outputs.claim(results_path)

    scored, detector = (
        (scoring.score_file(args.run, overrides, args.detections, args.split), None)
        if args.detections
        else scoring.score_run(args.run, overrides, args.weights, args.split, args.insize)
    )
    if scored is None:  # Only rank 0 gets the result.
        return
    if scored.boxes and scored.boxes.coco.limit_notice:
        logger.warning(scored.boxes.coco.limit_notice)
    if args.json:
        shared.print_json(args, scored.scores | scored.facts)
    else:
        _print_scores(scored)
    if (
        detector
        and not args.insize
        and scoring.keep_threshold(scored, detector, args.split, overrides)
    ):
        print("Saved the classes' thresholds for --threshold best.")
    if results_path and scored.boxes:
        with outputs.open(results_path) as file:
            writer = results.ResultsWriter(file, results_path)
            rows = scored.detection_rows()
            while batch := list(itertools.islice(rows, 1000)):
                writer.add(batch)
            writer.finish()
        print(f"Wrote {results_path}.")
    if report_path and scored.dataset is not None:
        outputs.warn_of_avoided()
        title = f"{args.detections or args.run} on data.{args.split}"
        log = [] if args.detections else scoring.read_log(Path(args.run))
        page = report.render_report(scored, title, log)
        outputs.write(report_path, page.encode("utf-8", "backslashreplace"))
        print(f"Wrote {report_path}.")


def _print_scores(scored: "ScoredRun") -> None:
    from chainer_det.reports.scored_run import describe_threshold

    for sentence in scored.describe_facts():
        print(sentence)
    print("\n\n".join(map(shared.table, scored.tables().values())))
    if scored.boxes:
        print(describe_threshold(scored.boxes.best_f1))
    for sentence in scored.scores.get("advice", ()):
        print(f"- {sentence}")


def _claim_report(args: argparse.Namespace, outputs: Outputs) -> Path | None:
    """Returns the report's path. If the run folder cannot be written, warns and skips it."""
    from chainer_det.reports.report import FILENAME, TRAIN_FILENAME

    if args.out:
        outputs.claim(args.out / FILENAME)
        return args.out / FILENAME
    if args.detections or not os.path.isdir(args.run):
        return None
    name = TRAIN_FILENAME if args.split == "train" else FILENAME
    try:
        return outputs.claim_free_name(Path(args.run, name))
    except UserError as error:
        logger.warning(f"There will be no report: {error}. Choose a folder with --out.")
        return None


def _compare(args: argparse.Namespace, runs: list[str], overrides: list[str]) -> None:
    from chainer_det.reports.comparison import compare, comparison_table

    if args.detections or args.out:
        raise UserError("--detections and --out take one run")
    compared, titles = compare(runs, overrides, args.weights, args.split, args.insize)
    if compared and args.json:
        shared.print_json(args, compared)
    elif compared:
        print(shared.table(comparison_table(compared, titles)))
