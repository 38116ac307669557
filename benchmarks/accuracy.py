"""Trains recipes on public datasets, and scores the last weights with COCO's measures.

    python benchmarks/accuracy.py DATA [--recipes NAME ...] [--datasets NAME ...] [KEY=VALUE ...]

DATA holds the folders bccd, aquarium, hit-uav, nuclei and coco-people; docs/accuracy.md describes
them. Each run has one thread and takes under an hour, or more for finetune_large. Training never
looks at `test`. Repeat the command to resume where it stopped.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

from chainer_det.runs.stored_run import read_log

DATASETS = ("bccd", "aquarium", "hit-uav", "nuclei", "coco-people")
PROGRAM = (sys.executable, "-m", "chainer_det")
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def node(root: Path, split: str) -> str:
    """Returns a split's dataset, as a config writes it."""
    if (root / "data.yaml").exists():
        found = {"type": "YOLO", "data": root / "data.yaml", "split": split}
    elif (root / "train.json").exists():
        found = {"type": "COCO", "annotations": root / f"{split}.json", "images": root / "images"}
    else:
        found = {"type": "VOC", "root": root, "split": split}
    return json.dumps(found, default=str)


def data_settings(root: Path, scored: str) -> list[str]:
    if (root.name, scored) == ("bccd", "test"):
        return [f"data.train={node(root, 'trainval')}", "data.valid=null"]
    settings = [f"data.train={node(root, 'train')}", f"data.valid={node(root, 'val')}"]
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


def result_of(recipe: str, settings: list[str], out: Path, scored: str) -> dict[str, float]:
    """`scored` is the node of the dataset to score."""
    saved = out.with_name(f"{out.name}.json")
    if not saved.exists():
        minutes = train(recipe, settings, out)
        command = [*PROGRAM, "eval", str(out), f"data.valid={scored}", "--json"]
        scores = json.loads(subprocess.check_output(command, env=ONE_THREAD))
        saved.write_text(json.dumps(scores | {"minutes": minutes, "settings": settings}))
    result = json.loads(saved.read_text())
    if result["settings"] != settings:
        raise SystemExit(f"{out} was trained with other settings: give another --out")
    return result


def plot(runs: dict[str, tuple[Path, float]], file: Path) -> None:
    """Draws the validation scores in each run's log. `runs` has its folder and its CPU minutes."""
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="CPU minutes", ylabel="AP on val")
    for name, (out, minutes) in runs.items():
        if scored := [entry for entry in read_log(out) if "validation/main/ap50" in entry]:
            shares = [entry["iteration"] / scored[-1]["iteration"] for entry in scored]
            scores = [entry["validation/main/map"] for entry in scored]
            axes.plot([share * minutes for share in shares], scores, "o-", label=name)
    axes.set(xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file)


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
    parser.add_argument("--plot", type=Path, help="a picture of AP against minutes")
    args, runs = parser.parse_intermixed_args(), {}
    print("| Recipe | Data | AP50 | AP | CPU minutes |\n|---|---|---|---|---|")
    for recipe in args.recipes:
        for name in args.datasets:
            root, out = args.data.absolute() / name, args.out / args.split / recipe / name
            settings = data_settings(root, args.split) + args.overrides
            result = result_of(recipe, settings, out, node(root, args.split))
            row = "| `{}` | {} | {ap50:.3f} | {ap:.3f} | {minutes:.0f} |"
            print(row.format(recipe, name, **result), flush=True)
            runs[f"{recipe}, {name}"] = out, result["minutes"]
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
