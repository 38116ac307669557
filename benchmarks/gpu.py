"""Checks training on a GPU, and times it beside torchvision. Needs no network.

    python benchmarks/gpu.py [--json] [--only PART ...] [--peer-python PYTHON]

Each part runs in a process of its own, and any failure makes the exit status 1. torchvision
needs its own environment beside the cuda11 and cuda12 extras, whose cuDNN is older than its own.
`--device cpu` runs the same parts at small sizes, to check this script.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).absolute().parent
PARTS = ("agreement", "quickstart", "communicator", "ssd300_step", "fpn_step")
# The least speed against torchvision. Then batch size, repeats and image side, on a GPU and small.
TIMED = {
    "ssd300_step": (1.0, ("32", "15"), ("1", "1")),
    "fpn_step": (0.7, ("2", "15", "800"), ("1", "1", "64")),
}
SECONDS_A_PART = 200

Result = dict[str, Any]


class Failed(Exception):
    pass


def output_of(python: str, module: str, *arguments: str) -> Result:
    try:
        done = subprocess.run(
            [python, "-m", f"speed_cases.{module}", *arguments],
            cwd=HERE,
            capture_output=True,
            text=True,
            timeout=SECONDS_A_PART,
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"no result after {SECONDS_A_PART} s") from None
    if done.returncode:
        raise Failed(done.stderr[-3000:] or f"exit status {done.returncode}")
    warnings = [line for line in done.stderr.splitlines() if "cuDNN" in line]
    return json.loads(done.stdout.splitlines()[-1]) | ({"warnings": warnings} if warnings else {})


def timed(part: str, args: argparse.Namespace) -> Result:
    least, *sizes = TIMED[part]
    size = sizes[args.device == "cpu"]
    result: Result = {"chainer_det": output_of(sys.executable, "ours", part, *size)}
    if subprocess.run(
        [args.peer_python, "-c", "import torchvision"], capture_output=True
    ).returncode:
        return result | {"notice": "torchvision is absent, so nothing is compared"}
    layouts = ("channels_last", "contiguous_format")
    tries = [output_of(args.peer_python, "pytorch", part, layout, *size) for layout in layouts]
    result["torchvision"] = min(tries, key=lambda found: found["seconds"])
    result["ratio"] = result["torchvision"]["seconds"] / result["chainer_det"]["seconds"]
    if args.device != "cpu" and result["ratio"] < least:
        result["failure"] = f"below {least} times torchvision's speed"
    return result


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has torchvision")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    os.environ["BENCHMARK_DEVICE"] = "cpu" if args.device == "cpu" else "cuda"
    os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    report = {}
    for part in args.only:
        started = time.monotonic()
        try:
            with (
                contextlib.nullcontext() if part in TIMED else tempfile.TemporaryDirectory() as out
            ):
                result = (
                    timed(part, args)
                    if out is None
                    else output_of(sys.executable, "checks", part, out)
                )
        except Failed as failure:
            result = {"failure": str(failure)}
        report[part] = result
        verdict = "FAILED" if "failure" in result else "passed"
        print(
            f"{part}: {verdict} in {time.monotonic() - started:.0f} s",
            file=sys.stderr if args.json else None,
        )
        for key, value in () if args.json else result.items():
            print(f"  {key}: {value}", flush=True)
    if args.json:
        print(json.dumps(report, indent=2))
    return int(any("failure" in result for result in report.values()))


if __name__ == "__main__":
    raise SystemExit(main())
