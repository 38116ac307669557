"""Trains recipes on public datasets, and scores the last weights with COCO's measures.

    python benchmarks/accuracy.py DATA [--recipes NAME ...] [--datasets NAME ...] [KEY=VALUE ...]

DATA holds the folders bccd, aquarium, hit-uav and nuclei; docs/accuracy.md describes them.
Each run has one thread and takes about an hour or less, or up to three for finetune_large.
Repeat the command to resume where it stopped.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

DATASETS = ("bccd", "aquarium", "hit-uav", "nuclei")
PROGRAM = (sys.executable, "-m", "chainer_det")
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def data_settings(root: Path, scored: str) -> list[str]:
    def node(split: str) -> str:
        if root.name == "aquarium":
            found = {"type": "YOLO", "data": root / "data.yaml", "split": split}
        elif root.name == "nuclei":
            annotations = root / f"{split}.json"
            found = {"type": "COCO", "annotations": annotations, "images": root / "images"}
        else:
            found = {"type": "VOC", "root": root, "split": split}
        return json.dumps(found, default=str)

    trained = "trainval" if (root.name, scored) == ("bccd", "test") else "train"
    settings = [f"data.train={node(trained)}", f"data.valid={node(scored)}"]
    if root.name == "hit-uav":
        settings.append("data.rename={DontCare: null, OtherVehicle: Car}")
    return settings


def train(recipe: str, settings: list[str], out: Path) -> float:
    """Returns the CPU minutes of the run, with those of its earlier parts."""
    record = out.with_name(f"{out.name}.cpu_seconds")
    record.parent.mkdir(parents=True, exist_ok=True)
    earlier = float(record.read_text()) if record.exists() else 0
    job = subprocess.Popen(
        [*PROGRAM, "train", recipe, *settings, f"out={out}", "--resume", "latest"],
        env=ONE_THREAD,
        stdout=sys.stderr,
    )
    before = os.times()
    try:
        job.wait()
    finally:
        job.wait()  # After Ctrl-C, the trainer first saves a snapshot.
        after = os.times()
        seconds = earlier + after.children_user - before.children_user
        seconds += after.children_system - before.children_system
        record.write_text(str(seconds))
    if job.returncode:
        raise SystemExit(f"{out}: training ended with status {job.returncode}")
    return seconds / 60


def result_of(recipe: str, settings: list[str], out: Path) -> dict[str, float]:
    saved = out.with_name(f"{out.name}.json")
    if not saved.exists():
        minutes = train(recipe, settings, out)
        printed = subprocess.check_output([*PROGRAM, "eval", str(out), "--json"], env=ONE_THREAD)
        scores = json.loads(printed)
        saved.write_text(json.dumps(scores | {"minutes": minutes, "settings": settings}))
    result = json.loads(saved.read_text())
    if result["settings"] != settings:
        raise SystemExit(f"{out} was trained with other settings: give another --out")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--recipes", nargs="+", default=["finetune", "ssd_resnet18"])
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=DATASETS)
    parser.add_argument("--split", choices=("val", "test"), default="val", help="the one to score")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    args = parser.parse_intermixed_args()
    print("| Recipe | Data | AP50 | AP | CPU minutes |\n|---|---|---|---|---|")
    for recipe in args.recipes:
        for name in args.datasets:
            settings = data_settings(args.data.absolute() / name, args.split) + args.overrides
            result = result_of(recipe, settings, args.out / args.split / recipe / name)
            row = "| `{}` | {} | {ap50:.3f} | {ap:.3f} | {minutes:.0f} |"
            print(row.format(recipe, name, **result), flush=True)


if __name__ == "__main__":
    main()
