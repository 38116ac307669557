"""Checks training on a GPU, and times it beside PyTorch. Needs no network.

    python benchmarks/gpu.py [--json] [--only CASE ...] [--peer-python PYTHON]

Each case runs in a process of its own, and any failure makes the exit status 1. The checks run side
by side, and then the timings one by one. A case that has no result in time fails, so the verdict
always comes within --seconds. torchvision needs its own environment beside the cuda11 and cuda12
extras, whose cuDNN is older than its own.
"""

import argparse
import functools
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from chainer_det.registry import FAMILIES

HERE = Path(__file__).absolute().parent
# They are compared with the CPU as each family's smallest model is, but have layers of real sizes.
RECIPES = {
    "finetune": ("model.insize=160", "model.window=160", "tiles=null"),
    "ssd_resnet18": ("model.insize=160",),
    "yolov3_resnet18": ("model.insize=160",),
    "multitask_resnet18": ("model.insize=160", "data.train.masks=true"),
    "faster_rcnn_resnet18": ("model.min_size=160",),
    "voc/ssd300": (),
    "voc/faster_rcnn_vgg16_voc07": ("model.min_size=192",),
    "coco/faster_rcnn_fpn_resnet50": ("model.min_size=192",),
}


class Timing(NamedTuple):
    least_ratio: float  # Of our speed to PyTorch's.
    size: tuple[str, ...]  # The batch size, the repeats and, if it can vary, the image's side.
    small: tuple[str, ...]


TIMINGS = {
    "finetune_step": Timing(1.0, ("4", "50", "256"), ("1", "1", "64")),
    "ssd300_step": Timing(1.0, ("32", "15"), ("1", "1")),
    "fpn_step": Timing(0.7, ("2", "15", "800"), ("1", "1", "64")),
}
CHECKS_SHARE = 0.55  # Of the time. The timings get the rest, and what the checks leave.
SECONDS_A_CHECK = 240  # So that one that hangs leaves time for those behind it.
MAX_SIDE_BY_SIDE = 8
FALLBACK = "cuDNN is not used"

Result = dict[str, Any]


class Failed(Exception):
    pass


def checks(small: bool) -> dict[str, tuple[str, ...]]:
    """Returns each check's arguments. The longest check comes first."""
    return {
        "quickstart": ("quickstart", "small" if small else "full"),
        "communicator": ("communicator",),
        **{f"family:{f.name.replace(' ', '_')}": ("family", f.name) for f in FAMILIES},
        **{name: ("recipe", name, *settings) for name, settings in RECIPES.items()},
    }


def output_of(python: str, module: str, *arguments: str, deadline: float, **env: str) -> Result:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise Failed("no time was left to start it")
    try:
        done = subprocess.run(
            [python, "-m", f"speed_cases.{module}", *arguments],
            cwd=HERE,
            env=os.environ | {"BENCHMARK_DEVICE": "cuda"} | env,
            capture_output=True,
            text=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"no result after {seconds:.0f} s") from None
    if done.returncode:
        raise Failed(done.stderr[-3000:] or f"exit status {done.returncode}")
    result = json.loads(done.stdout.splitlines()[-1])
    if warnings := [line for line in done.stderr.splitlines() if FALLBACK in line]:
        result["failure"] = "\n".join(filter(None, (result.get("failure"), *warnings)))
    return result


def timed(name: str, args: argparse.Namespace, deadline: float) -> Result:
    timing = TIMINGS[name]
    size = timing.small if args.small else timing.size
    ours = output_of(sys.executable, "ours", name, *size, deadline=deadline)
    result: Result = {"chainer_det": ours}
    if "failure" in ours:
        return result | {"failure": ours.pop("failure")}
    peer = {"BENCHMARK_DEVICE": "cpu", "PYTHONPATH": ""} if args.small else {}
    try:
        tries = [
            output_of(args.peer_python, "pytorch", name, layout, *size, deadline=deadline, **peer)
            for layout in ("channels_last", "contiguous_format")
        ]
    except Failed as failure:
        if "No module named 'torch" in str(failure):
            return result | {"notice": "torchvision is absent, so nothing is compared"}
        return result | {"failure": f"PyTorch: {failure}"}
    result["pytorch"] = theirs = min(tries, key=lambda found: found["seconds"])
    result["ratio"] = theirs["seconds"] / ours["seconds"]
    # torchvision's RPN has one score for each anchor where ChainerCV's has two.
    if not math.isclose(ours["parameters"], theirs["parameters"], rel_tol=1e-3):
        result["failure"] = "the networks differ"
    elif result["ratio"] < timing.least_ratio and not args.small:
        result["failure"] = f"below {timing.least_ratio} times PyTorch's speed"
    return result


def judged(name: str, case: Callable[[], Result], as_json: bool) -> Result:
    """Runs a case and prints its verdict. Whatever goes wrong is that case's failure alone."""
    started = time.monotonic()
    try:
        result = case()
    except Exception as error:
        result = {"failure": str(error) if isinstance(error, Failed) else repr(error)}
    verdict = "FAILED" if "failure" in result else "passed"
    lines = [f"{name}: {verdict} in {time.monotonic() - started:.0f} s"]
    lines += [f"  {key}: {value}" for key, value in result.items() if not as_json]
    print("\n".join(lines), file=sys.stderr if as_json else None, flush=True)
    return result


def run(args: argparse.Namespace) -> dict[str, Result]:
    started, cores = time.monotonic(), len(os.sched_getaffinity(0))
    chosen = {name: case for name, case in checks(args.small).items() if name in args.only}
    timings = [name for name in TIMINGS if name in args.only]
    checks_end = started + args.seconds * (CHECKS_SHARE if timings else 1)
    side_by_side = min(cores, MAX_SIDE_BY_SIDE)
    threads = {"OMP_NUM_THREADS": str(cores // side_by_side)}

    def check(name: str) -> Result:
        deadline = min(time.monotonic() + SECONDS_A_CHECK, checks_end)
        return judged(
            name,
            lambda: output_of(
                sys.executable, "checks", *chosen[name], deadline=deadline, **threads
            ),
            args.json,
        )

    with ThreadPoolExecutor(side_by_side) as pool:
        report = dict(zip(chosen, pool.map(check, chosen)))
    for n_done, name in enumerate(timings):
        now = time.monotonic()
        deadline = now + (started + args.seconds - now) / (len(timings) - n_done)
        report[name] = judged(name, functools.partial(timed, name, args, deadline), args.json)
    return report


def main(argv: list[str] | None = None) -> int:
    cases = [*checks(small=False), *TIMINGS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=cases, default=cases, metavar="CASE")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has torchvision")
    parser.add_argument("--seconds", type=float, default=560, help="for all cases together")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to test this script")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)
    report = run(args)
    failed = [name for name, result in report.items() if "failure" in result]
    verdict = f"FAILED: {', '.join(failed)}" if failed else f"All {len(report)} cases passed."
    print(json.dumps(report, indent=2) if args.json else verdict)
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
