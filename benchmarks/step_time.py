"""Times the recipes' steps and prediction beside another release, PyTorch and ONNX Runtime.

    python benchmarks/step_time.py [--json] [--against PYTHON] [--only ROW ...]

The contenders of a row run in processes of their own and take turns, so that a machine's drift
reaches all alike. With --against, the Python of another installation, both use its recipes, so that
a lighter network does not count. Run it on an idle machine. On two cores it takes a few minutes,
once PyTorch is installed and has compiled its network.
"""

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from speed import HERE, peer_python

ROWS = ("threads", "shares", "pytorch", "torchvision", "onnxruntime", "host")
LAYOUTS = ("channels_last", "contiguous_format")
TURN = 3  # Steps. The first warms the caches again.
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

Result = dict[str, Any]


class Contender(NamedTuple):
    python: str
    n_threads: int
    module: str
    arguments: tuple[object, ...]


def in_turns(contenders: dict[str, Contender], folder: str) -> dict[str, Result]:
    """Starts them one after another, and then gives each a turn until all are done."""
    with contextlib.ExitStack() as stack:
        running, results = {}, {}
        for name, contender in contenders.items():
            print(f"starting {name}", file=sys.stderr, flush=True)
            running[name] = stack.enter_context(start(contender, folder))
            results[name] = wait_for(running[name], name)
        while waiting := [name for name, result in results.items() if not result]:
            for name in waiting:
                time.sleep(0.2)  # The last one's threads stop spinning.
                print(file=running[name].stdin, flush=True)
                results[name] = wait_for(running[name], name)
    return results


def start(contender: Contender, folder: str) -> subprocess.Popen[str]:
    python, n_threads, module, arguments = contender
    paths = [HERE, HERE.parent] if python == sys.executable else [HERE]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "BENCHMARK_TURN": str(TURN)}
    return subprocess.Popen(
        [python, "-m", f"speed_cases.{module}", *map(str, arguments)],
        cwd=folder,
        env=os.environ | settings | dict.fromkeys(_THREAD_SETTINGS, str(n_threads)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def wait_for(process: subprocess.Popen[str], name: str) -> Result:
    """Returns its result, or an empty one if it wants another turn."""
    for line in process.stdout or ():
        if line == "waiting\n":
            return {}
        if line.startswith("{"):
            process.wait()
            return json.loads(line)
    raise SystemExit(f"{name} failed")


def compared(contenders: dict[str, Contender], folder: str) -> Result:
    """`ratio` is each contender's time over the first's."""
    results = in_turns(contenders, folder)
    ours = next(iter(results.values()))
    for result in results.values():
        for key, tolerance in (("parameters", 0), ("detections", 0.1)):
            if not math.isclose(ours.get(key, 0), result.get(key, 0), rel_tol=tolerance):
                raise SystemExit(f"the contenders differ in their {key}: {results}")
        result["ratio"] = result["seconds"] / ours["seconds"]
    return results


def measure(row: str, args: argparse.Namespace, configs: Result, folder: str) -> Result:
    def ours(*arguments: object) -> Contender:
        return Contender(sys.executable, args.threads, "recipes", arguments)

    def pytorch(*arguments: object) -> Contender:
        return Contender(peer_python(args.peers), args.threads, "pytorch", arguments)

    finetune, repeats = configs["finetune"], TURN * args.turns
    if row == "host":
        other = ["--against", args.host_against] if args.host_against else []
        command = [args.cuda_python, HERE / "host_time.py", "--json", f"--turns={args.turns}"]
        return json.loads(subprocess.check_output([*command, *other]))
    if row == "shares":
        return in_turns({row: ours("shares", finetune, "photos", repeats)}, folder)[row]
    if row == "threads":
        step = ours("step", finetune, "photos", 2 * repeats)
        contenders = {"chainer_det": step, "on one thread": step._replace(n_threads=1)}
        if args.against:
            contenders["other release"] = step._replace(python=args.against)
    elif row == "pytorch":
        contenders = {"chainer_det": ours("step", finetune, "windows", repeats)}
        for mode, layout in [*(("eager", layout) for layout in LAYOUTS), ("compiled", LAYOUTS[0])]:
            contenders[f"{mode}, {layout}"] = pytorch(
                "finetune_step", layout, 4, repeats, 256, mode
            )
    elif row == "torchvision":
        repeats = TURN * -(-args.turns // 2)
        contenders = {"chainer_det": ours("step", configs["ssd_resnet18"], "ssd", repeats)}
        contenders |= {layout: pytorch("ssd_resnet18_step", layout, repeats) for layout in LAYOUTS}
    else:
        threshold = in_turns({"export": ours("export", finetune)}, folder)["export"]["threshold"]
        contenders = {
            "chainer_det": ours("predict", threshold, 3 * repeats),
            "onnxruntime": ours("onnx_predict", 3 * repeats),
        }
    return compared(contenders, folder)


def describe(row: str, found: Result) -> list[str]:
    if row == "shares":
        gains = ", ".join(f"{gain:.1f}x on {n}" for n, gain in found["estimated_gain"].items())
        return [
            f"{found['serial_share']:.1%} is serial; {found['hand_overs']} kernels are spread",
            f"estimated, without limits of memory: {gains} cores",
        ]
    if row == "host":
        return [
            f"{recipe:28} {r['ms']:7.1f} ms"
            + (f"  {r['ratio']:.3f} of the other's {r['other']['ms']:.1f}" if "other" in r else "")
            for recipe, r in found.items()
        ]
    return [
        f"{name:28} {1000 * r['seconds']:7.1f} ms  {r['ratio']:.2f}x  peak {r['peak_mb']:4.0f} MB, "
        f"{r['peak_mb'] - r['imported_mb']:4.0f} MB above imports"
        for name, r in found.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW")
    parser.add_argument("--against", type=os.path.abspath, metavar="PYTHON")
    parser.add_argument("--host-against", metavar="OTHER", help="host_time.py's --against")
    parser.add_argument("--cuda-python", default=sys.executable, help="runs host_time.py")
    parser.add_argument("--peers", type=Path, default=HERE / ".peers", help="PyTorch's environment")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=5, help=f"of {TURN} steps each")
    args, report = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        owner = Contender(args.against or sys.executable, 1, "recipes", ("recipes",))
        configs = in_turns({"recipes": owner}, folder)["recipes"]
        for row in args.only:
            report[row] = measure(row, args, configs, folder)
            lines = describe(row, report[row])
            print(row, *lines, sep="\n  ", file=sys.stderr if args.json else None, flush=True)
    if args.json:
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
