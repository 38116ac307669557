"""Counts a weak model's mistakes in the images that `predict --pick` chooses, and in all others.

    python benchmarks/picking.py FOLDER... [--iterations 300] [--pick 30]

Each FOLDER is a labelled dataset. `finetune` trains on 50 of its training images and chooses its
threshold on 20 more. The rest stand for unlabelled ones. A mistake is a missed object or a false
alarm, at an IoU of 0.5.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
from chainercv.utils import bbox_iou

import chainer_det
from chainer_det.builder.datasets import build_data
from chainer_det.data import Record
from chainer_det.inference.detector import Detector
from chainer_det.inference.picking import pick_images
from chainer_det.runtime.world import Alone


def write_table(path: Path, records: list[Record], names: tuple[str, ...]) -> Path:
    rows = (
        f"{record.file},{left},{top},{right},{bottom},{names[label]}\n"
        for record in records
        for (top, left, bottom, right), label in zip(record.bbox, record.label)
    )
    path.write_text("".join(rows))
    return path


def count_mistakes(detector: Detector, record: Record, names: tuple[str, ...]) -> int:
    found = detector.detect(str(record.file))
    overlaps = bbox_iou(found.xyxy[:, [1, 0, 3, 2]], record.bbox)
    overlaps[np.array(found.names, str)[:, None] != np.array(names)[record.label]] = 0
    n_right = 0
    for row in overlaps:
        if row.size and row.max() >= 0.5:
            overlaps[:, row.argmax()] = 0
            n_right += 1
    return len(found.scores) + len(record.bbox) - 2 * n_right


def measure(folder: Path, work: Path, n_iterations: int, count: int) -> str:
    config = chainer_det.load_config("finetune", [f"data.train={folder}"])
    dataset = build_data(config, Alone()).datasets["train"]
    names = dataset.label_names
    records = [dataset.record(i) for i in np.random.default_rng(0).permutation(len(dataset))]
    train, valid = (
        {"type": "CSV", "annotations": write_table(work / f"{split}.csv", part, names)}
        for split, part in (("train", records[:50]), ("valid", records[50:70]))
    )
    known = sorted({names[label] for record in records[:50] for label in record.label})
    data = {"train": train, "valid": valid, "classes": known, "workers": 0}
    run = chainer_det.train(data=data, stop=(n_iterations, "iteration"), out=work / "run")
    detector = chainer_det.load_detector(run)
    mistakes = {Path(str(r.file)): count_mistakes(detector, r, names) for r in records[70:]}
    picked = pick_images(detector, list(mistakes), count, detector.threshold())
    ours, chance = np.mean([mistakes[file] for file in picked]), np.mean([*mistakes.values()])
    return f"| {folder.name} | {len(mistakes)} | {ours:.1f} | {chance:.1f} | {ours / chance:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--pick", type=int, default=30)
    args = parser.parse_args()
    print("| Data | Images | Mistakes a picked image | A random one | Ratio |\n" + "|---" * 5 + "|")
    for folder in args.folders:
        with tempfile.TemporaryDirectory() as work, contextlib.redirect_stdout(sys.stderr):
            row = measure(folder.absolute(), Path(work), args.iterations, args.pick)
        print(row, flush=True)


if __name__ == "__main__":
    main()
