"""Trains each task on public datasets for a fixed time, and scores the last weights.

    python benchmarks/tasks.py DATA [--datasets NAME ...] [--minutes 19] [KEY=VALUE ...]

DATA holds the folders nuclei, facades, hit-uav-obb, glue-tubes and coco-people. The rotated boxes
get a second run, of upright boxes, to compare with. The time is the clock's, so use an idle core.
Repeat the command to resume where it stopped.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from accuracy import data_settings, node, result_of

import chainer_det
from chainer_det.data import YOLO
from chainer_det.structures.boxes import Array, paired_ious

# Each dataset's task, and the beginning of the names of its scores.
TASKS = {
    "nuclei": ("instance_masks", "mask"),
    "facades": ("instance_masks", "mask"),
    "hit-uav-obb": ("rotated_boxes", "rotated"),
    "glue-tubes": ("keypoints", "keypoint"),
    "coco-people": ("keypoints", "keypoint"),
}


def pairs(run: Path, dataset: YOLO, class_name: str) -> Iterator[tuple[Array, Array | None]]:
    """Yields each object's points, and those of the surest detection at an IoU of 0.5, if any."""
    detector, (field,) = chainer_det.load_detector(run), dataset.fields
    for i in range(len(dataset)):
        true = dataset.usable_instances(i)
        true = true[true.label == dataset.label_names.index(class_name)]
        found = detector.detect(dataset.pixels(i)).filter(class_name).instances
        for box, points in zip(true.bbox, true.fields[field].points):
            fitting = found.fields[field].points[paired_ious(found.bbox, box) >= 0.5]
            yield points, fitting[0] if len(fitting) else None


def long_side_degrees(corners: Array) -> float:
    y, x = max(np.diff(corners[:3], axis=0), key=lambda side: float(np.hypot(*side)))
    return float(np.degrees(np.arctan2(y, x)))


def angle_error(run: Path, root: Path, split: str) -> str:
    dataset = YOLO(root / "data.yaml", split, fields=["corners"])
    cars = list(pairs(run, dataset, "Car"))
    gaps = [long_side_degrees(a) - long_side_degrees(b) for a, b in cars if b is not None]
    error = np.median(np.abs((np.array(gaps) + 90) % 180 - 90))
    return f"median angle error {error:.1f} degrees, on the {len(gaps)} of {len(cars)} cars found"


def right_way_round(run: Path, root: Path, split: str) -> str:
    dataset = YOLO(root / "data.yaml", split, fields=["keypoints"])
    tubes = list(pairs(run, dataset, "glue_tube"))
    right = [(a[1] - a[0]) @ (b[1] - b[0]) > 0 for a, b in tubes if b is not None]
    return f"of {len(tubes)} tubes, {len(right)} are found and {sum(right)} the right way round"


def row_for(name: str, args: argparse.Namespace) -> list[str]:
    root, (task, prefix), out = args.data.absolute() / name, TASKS[name], args.out / args.split
    settings = [*data_settings(root, args.split), f"stop=[{args.minutes},minute]"]
    settings += ["data.workers=0", *args.overrides]  # Then a minute is also a CPU minute.
    run, scored = out / f"{name}-{task}", node(root, args.split)
    own: dict[str, Any] = result_of("finetune", [*settings, f"task={task}"], run, scored)
    boxes, note = own, ""
    if name == "hit-uav-obb":
        boxes = result_of("finetune", [*settings, "task=boxes"], out / f"{name}-boxes", scored)
        note = f"boxes are from task=boxes; {angle_error(run, root, args.split)}"
    elif name == "glue-tubes":
        note = right_way_round(run, root, args.split)
    cells = [name, task]
    for key in ("ap50", "ap"):
        shape, box = own[f"{prefix}_{key}"], boxes[key]
        cells += [f"{shape:.3f}", f"{box:.3f}", f"{shape / box:.2f}" if box else "-"]
    return [*cells, f"{own['minutes']:.1f}", note]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--datasets", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--minutes", type=float, default=19, help="of each run")
    parser.add_argument("--split", choices=("val", "test"), default="val", help="the one to score")
    parser.add_argument("--out", type=Path, default=Path("runs/tasks"))
    args = parser.parse_intermixed_args()
    print("| Data | Task | AP50 | Box AP50 | Ratio | AP | Box AP | Ratio | CPU minutes | |")
    print("|---" * 10 + "|")
    for name in args.datasets:
        print(f"| {' | '.join(row_for(name, args))} |", flush=True)


if __name__ == "__main__":
    main()
