"""Trains the bundled ResNet-18 configs on BCCD's trainval, and scores the last weights on test.

    python benchmarks/accuracy.py --bccd BCCD_Dataset/BCCD [--only RUN ...]

Each run takes about a quarter of an hour on two cores. An interrupted one is resumed.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

RUNS = {
    "ssd_seed0": ("ssd_resnet18", 0),
    "ssd_seed1": ("ssd_resnet18", 1),
    "faster_rcnn_seed0": ("faster_rcnn_resnet18", 0),
}
TARGETS = {
    "ssd_resnet18": {"ap50": 0.91, "ap": 0.59},
    "faster_rcnn_resnet18": {"ap50": 0.88, "ap": 0.52},
}


def train_and_score(config: str, seed: int, bccd: Path, out: Path) -> dict[str, float]:
    def dataset(split: str) -> str:
        return json.dumps({"type": "VOC", "root": str(bccd.absolute()), "split": split})

    program = [sys.executable, "-m", "chainer_det"]
    settings = [f"data.train={dataset('trainval')}", f"data.valid={dataset('test')}"]
    settings += [f"seed={seed}", f"out={out}"]
    subprocess.run(
        [*program, "train", config, *settings, "--resume", "latest"], check=True, stdout=sys.stderr
    )
    scores = json.loads(subprocess.check_output([*program, "eval", str(out), "--json"]))
    return scores | {"minutes": json.loads((out / "log").read_text())[-1]["elapsed_time"] / 60}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--bccd", type=Path, default=Path(__file__).absolute().parents[2] / "shared/data/bccd"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), metavar="RUN")
    args = parser.parse_args()
    results = {name: train_and_score(*RUNS[name], args.bccd, args.out / name) for name in args.only}
    for name, scores in results.items():
        print("{}: AP50 {ap50:.3f}, AP {ap:.3f}, {minutes:.1f} minutes".format(name, **scores))
    for config, targets in TARGETS.items():
        own = [scores for name, scores in results.items() if RUNS[name][0] == config]
        for key, target in targets.items() if own else ():
            mean = statistics.mean(scores[key] for scores in own)
            verdict = "met" if mean >= target else "MISSED"
            print(f"{config}: {key} {mean:.3f} over {len(own)} run(s), target {target}: {verdict}")


if __name__ == "__main__":
    main()
