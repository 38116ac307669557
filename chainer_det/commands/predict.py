"""Detect, track and count in images, videos and streams; write pictures, JSON or a dataset."""

import argparse
import contextlib
import logging
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chainer_det.commands import shared
from chainer_det.errors import RunError, UserError, listing
from chainer_det.outputs import Outputs, locked

if TYPE_CHECKING:
    from chainer_det.data.frames import Location
    from chainer_det.inference.counting import TrackCounter

MASKS = "masks"

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_run(parser)
    parser.add_argument(
        "inputs",
        metavar="SOURCE",
        nargs="+",
        help="images, videos and folders, or one camera's number or stream's URL",
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="default: predictions, for a stream with the time"
    )
    shared.add_threshold(parser)
    parser.add_argument(
        "--classes", metavar="NAME,NAME", action="append", help="keep only these classes"
    )
    parser.add_argument(
        "--every", metavar="N", type=_positive, default=1, help="take every Nth frame or image"
    )
    parser.add_argument(
        "--format",
        choices=("coco", "voc", "yolo", "csv", "labelme"),
        help="also write a dataset, to correct in a labelling tool and train on",
    )
    parser.add_argument(
        "--pick", metavar="N", type=_positive, help="take only the N images most worth labelling"
    )
    parser.add_argument(
        "--pictures",
        metavar="DIR",
        type=Path,
        help="where pictures and masks go: by default --out, and with --format nowhere",
    )
    parser.add_argument("--no-pictures", action="store_true", help="draw nothing")
    parser.add_argument("--track", action="store_true", help="give each object a track_id")
    parser.add_argument(
        "--line",
        metavar="[NAME=]X,Y,X,Y",
        action="append",
        help="count the tracks that cross this line, in pixels or in shares of the frame",
    )
    parser.add_argument(
        "--zone",
        metavar="[NAME=]X,Y,X,Y,...",
        action="append",
        help="count the tracks that stay in this rectangle or polygon",
    )
    shared.add_insize(parser)
    shared.add_tile(parser)
    parser.add_argument(
        "--device", default="auto", help="auto (the default), cpu or a GPU's number"
    )
    shared.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from chainer_det.inference.loading import load_detector
    from chainer_det.inference.picking import pick_images
    from chainer_det.inference.prediction import PredictRun
    from chainer_det.inference.result import class_choice
    from chainer_det.inference.sinks import detections_file, formats, pictures, tracks
    from chainer_det.inference.sinks.base import Sink
    from chainer_det.inference.sources import Reader, locate
    from chainer_det.inference.thresholds import require_valid
    from chainer_det.tasks.boxes import BOXES

    require_valid(args.threshold, "--threshold")
    counters = _counters(args)
    track = args.track or bool(counters)
    if track and args.pick:
        raise UserError("--pick chooses single images, which cannot be tracked or counted")
    if counters and args.format:
        raise UserError("a dataset's folder holds no counts; use --format in a run of its own")
    inputs = [locate(given) for given in args.inputs]
    is_stream = not all(isinstance(location, Path) for location in inputs)
    # A stream cannot be searched again, so by default no later run may replace its results.
    args.out = args.out or Path(f"predictions{time.strftime('_%Y%m%d_%H%M%S') * is_stream}")
    outputs, results_path = Outputs("predict"), args.out / detections_file.FILENAME
    outputs.claim(results_path)
    drawn = args.pictures or (None if args.format else args.out)
    media = _find_media(inputs, args, drawn, outputs)

    detector = load_detector(args.run, args.weights, args.device, args.tile, args.insize)
    detector.require_predictor()
    if args.format and BOXES not in detector.tasks:
        raise UserError("--format writes a dataset of boxes, and this model predicts none")
    names, threshold = detector.label_names, detector.threshold(args.threshold)
    classes = args.classes and [n for text in args.classes for n in _split(text, names)]
    chosen = [name for name, kept in zip(names, class_choice(classes, names)) if kept]
    print(threshold.describe(names), flush=True)
    if args.pick:
        files = [location for location in media if isinstance(location, Path)][:: args.every]
        picked = pick_images(detector, files, args.pick, threshold, classes)
        media = {file: media[file] for file in picked}

    # The order matters: an image that the dataset or the results cannot take gets no picture.
    sinks: list[Sink] = []
    if args.format:
        sinks.append(
            formats.claim_dataset(args.format, args.out, outputs, media, chosen, detector.tasks)
        )
    counts = tracks.Counts(args.out, outputs, counters) if counters else None
    masks = pictures.Masks(drawn / MASKS, outputs, media) if drawn else None
    sinks += filter(None, [counts, masks])
    sinks.append(detections_file.DetectionsFile(results_path, outputs, detector.category_ids))
    files_written = {"detections": results_path, "dataset": args.format and args.out}
    if track and not args.format:
        sinks.append(tracks.MOTFiles(args.out / tracks.TRACKS, outputs, media))
        files_written["tracks"] = args.out / tracks.TRACKS
    if drawn and not args.no_pictures:
        sinks.append(pictures.Pictures(drawn, outputs, media, counts.overlays if counts else list))
        files_written["pictures"] = drawn
    outputs.warn_of_avoided()

    job = PredictRun(detector, threshold, classes, track)
    every = 1 if args.pick else args.every
    reader = Reader(detector.read_pixels, every, lambda: job.stop.signal, is_strict=is_stream)
    with locked(args.out, "predict"):
        job.run(reader.sources(media, as_sequences=track), sinks)
    outputs.warn_of_avoided()
    if job.failure:
        n_finished = job.n_images + job.n_frames
        kept = f"The detections of the {n_finished} finished images are in {results_path}."
        if isinstance(job.failure, RunError):
            raise RunError(f"{str(job.failure).rstrip('.')}. {kept}") from job.failure
        logger.warning(kept)
        raise job.failure

    files_written["counts"] = counts and args.out / tracks.COUNTS
    files_written["masks"] = masks and masks.count and masks.folder
    summary = {
        "threshold": threshold.lowest,
        "class_thresholds": dict(zip(names, threshold.by_label)),
        "images": job.n_images,
        "frames": job.n_frames,
        "dropped_frames": job.n_dropped,
        "skipped": reader.skipped,
        "tracks" if track else "detections": dict(job.counts.most_common()),
        "counts": counts.totals if counts else [],
        "files": {kind: str(path) for kind, path in files_written.items() if path},
        "stopped_by": signal.Signals(job.stop.signal).name if job.stop.signal else None,
    }
    with contextlib.suppress(OSError) if job.stop.signal else contextlib.nullcontext():
        # After a signal, the terminal or the pipe may be gone.
        if args.json:
            shared.print_json(args, summary)
        else:
            text = _describe(summary, args, BOXES in detector.tasks)
            print(text, file=sys.stderr if job.stop.signal else sys.stdout)
    return 128 + job.stop.signal if job.stop.signal else 0


def _find_media(
    inputs: "list[Location]", args: argparse.Namespace, drawn: Path | None, outputs: Outputs
) -> "dict[Location, str]":
    """Finds the images and videos, without those that an earlier `predict` drew."""
    from chainer_det.data.frames import is_video, public_name
    from chainer_det.inference.sources import find_media

    targets = {"--out": args.out.resolve(), "--pictures": (drawn or args.out).resolve()}
    if args.format and drawn and targets["--pictures"].is_relative_to(targets["--out"]):
        raise UserError(
            f"--pictures {drawn} lies in the dataset, where labelling tools would take the "
            f"pictures for its images; choose a folder outside {args.out}"
        )
    for path in (location for location in inputs if isinstance(location, Path)):
        for option, out in targets.items():
            if (path if path.is_dir() else path.parent).resolve() == out:
                raise UserError(
                    f"{option} {out} holds the images themselves; choose another folder"
                )

    def is_output(folder: Path, file: Path) -> bool:
        outs = (out for out in targets.values() if not folder.resolve().is_relative_to(out))
        return any(map(file.parent.resolve().is_relative_to, outs)) and outputs.is_own(file)

    media = find_media(inputs, is_output)
    if args.pick and (videos := [public_name(at) for at in media if is_video(at)]):
        raise UserError(f"--pick chooses among image files, and not in {listing(videos)}")
    for location in media:
        if isinstance(location, Path):
            outputs.protect(location)
    return media


def _counters(args: argparse.Namespace) -> "list[TrackCounter]":
    from chainer_det.inference.counting import LineCounter, ZoneCounter

    counters: dict[str, TrackCounter] = {}
    for word, texts, kind in (("line", args.line, LineCounter), ("zone", args.zone, ZoneCounter)):
        for number, text in enumerate(texts or (), 1):
            name, _, values = text.rpartition("=")
            name = name or (word if len(texts) == 1 else f"{word} {number}")
            try:
                points = [float(value) for value in values.replace(",", " ").split()]
            except ValueError:
                raise UserError(f"--{word} {text}: expected numbers, as 0,300,640,300") from None
            if name in counters:
                raise UserError(f"--{word} {text}: two counters have the name {name}")
            counters[name] = kind(points, name)
    return list(counters.values())


def _counted(n: int, plural: str) -> str:
    return f"{n} {plural.removesuffix('s') if n == 1 else plural}"


def _describe(summary: dict[str, Any], args: argparse.Namespace, finds_objects: bool) -> str:
    files, is_tracked = summary["files"], "tracks" in summary
    found = summary["tracks" if is_tracked else "detections"]
    searched = [_counted(summary[kind], kind) for kind in ("images", "frames") if summary[kind]]
    noun = "tracks" if is_tracked else "detections" if summary["frames"] else "objects"
    text = f"Found {_counted(sum(found.values()), noun)} in"
    if not finds_objects:
        text = "Classified" if found or "masks" not in files else "Segmented"
    text += f" {' and '.join(searched)}"
    text += f": {listing((f'{n} {name}' for name, n in found.items()), 8)}." if found else "."
    sentences = [text]
    if summary["stopped_by"]:
        sentences.insert(0, f"Stopped by {summary['stopped_by']}; what was finished is kept.")
    if summary["skipped"]:
        sentences.append(f"{len(summary['skipped'])} could not be read.")
    if summary["dropped_frames"]:
        sentences.append(f"{summary['dropped_frames']} frames were dropped to keep up.")
    if noun == "detections" and finds_objects:
        sentences.append("Add --track to count each object once.")
    if args.format:
        sentences.append(f"{args.out} is a dataset in the {args.format} format.")
        if not (args.pictures or args.no_pictures):
            sentences.append("Add --pictures DIR for pictures and any masks.")
    else:
        sentences.append(f"See {files['detections']}.")
    kinds = ("pictures", "masks", "tracks", "counts")
    sentences += [f"The {kind} are in {files[kind]}." for kind in kinds if kind in files]
    rows = [list(row.values()) for row in summary["counts"]]
    table = "\n\n" + shared.table([list(summary["counts"][0]), *rows]) if rows else ""
    return " ".join(sentences) + table


def _split(text: str, label_names: tuple[str, ...]) -> list[str]:
    """Splits at commas, unless the whole text is a class's name."""
    return [text] if text in label_names else [name.strip() for name in text.split(",")]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got {text}")
    return int(text)
