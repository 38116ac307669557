"""Times the host's part of a GPU training step. No card can make a step shorter than this.

    python benchmarks/host_time.py [--json] [--only RECIPE ...] [--against OTHER]

It needs no GPU: the real CuPy runs over one that does nothing (tests/dry_run). The times are the
process's CPU time, without the loader's worker and without the real driver's cost of a launch.
Where this Python has no CuPy, the environment of `make test-cuda` is used, and made on first use.

OTHER is another checkout, or the Python of another installation with the cuda13 extra. The two
then take turns, both with OTHER's recipes, so that a lighter network does not count.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).absolute().parents[1]
RECIPES = {
    "finetune": ["model.insize=448", "model.window=256", "model.min_stride=8", "tiles=null"],
    "ssd_resnet18": ["model.insize=320"],
}
SETTINGS = ["device=0", "model.pretrained=null", "extensions=null", "stop=[10000,iteration]"]
SETTINGS += ["data.train={type: Shapes, length: 200, size: 320}", "data.valid=null"]
STEPS_A_TURN = 8

Result = dict[str, Any]


def serve(recipe: str, config: str) -> None:
    """Runs in each copy's own process. It takes a turn for each line that it reads."""
    import idle_gpu

    import chainer_det  # isort: skip
    from chainer_det.config.inheritance import find_config
    from chainer_det.kernels.plug import use_kernels

    overrides = [*SETTINGS, *RECIPES[recipe], "out=run"]
    trainer = chainer_det.build_trainer(chainer_det.load_config(config, overrides))
    chain = trainer.updater.get_optimizer("main").target
    facts: Result = {"package": chainer_det.__path__[0], "config": str(find_config(config))}
    facts["parameters"] = sum(param.size for param in chain.params())
    with use_kernels():
        for _ in sys.stdin:
            times = []
            for _ in range(STEPS_A_TURN):
                with trainer.reporter.scope({}), idle_gpu.counting() as counts:
                    started = time.process_time()
                    trainer.updater.update()
                    times.append(1000 * (time.process_time() - started))
            turn = {"ms": times, "launches": counts.launches, "waits": counts.waits}
            print(json.dumps(turn | facts), flush=True)
    trainer.updater.finalize()


def start(
    copy: Path, python: str, recipe: str, config: str, stack: contextlib.ExitStack
) -> subprocess.Popen[str]:
    """`copy` is a checkout, which `python` runs, or another Python."""
    paths = [ROOT / "tests" / "dry_run", *([copy] if copy.is_dir() else [])]
    process = subprocess.Popen(
        [python if copy.is_dir() else copy, Path(__file__).absolute(), "--serve", recipe, config],
        cwd=stack.enter_context(tempfile.TemporaryDirectory()),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    return stack.enter_context(process)


def take_turn(process: subprocess.Popen[str]) -> Result:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith("{"):
            return json.loads(line)
    raise SystemExit("the step failed")


def measure(recipe: str, copies: list[Path], python: str, n_turns: int) -> Result:
    """The last copy's recipe serves all. Each copy's first turn warms it up."""
    with contextlib.ExitStack() as stack:
        config = recipe
        processes: list[subprocess.Popen[str]] = []
        for copy in reversed(copies):
            processes.insert(0, start(copy, python, recipe, config, stack))
            config = take_turn(processes[0])["config"]
        rounds = [list(map(take_turn, processes)) for _ in range(n_turns)]
    ours, *others = (
        turns[-1] | {"ms": statistics.median(ms for turn in turns for ms in turn["ms"])}
        for turns in zip(*rounds)
    )
    for other in others:
        if ours["parameters"] != other["parameters"]:
            raise SystemExit(f"{recipe}: the networks differ: {ours}, {other}")
        ours |= {"other": other, "ratio": ours["ms"] / other["ms"]}
    return ours


def python_with_cupy() -> str:
    if importlib.util.find_spec("cupy_backends"):
        return sys.executable
    make = ["make", "-s", f"PYTHON={sys.executable}", ".venv-cuda13/.installed"]
    subprocess.run(make, cwd=ROOT, stdout=sys.stderr, check=True)
    return str(ROOT / ".venv-cuda13" / "bin" / "python")


def describe(result: Result) -> str:
    return "{ms:.1f} ms, {launches} launches, {waits} waits".format(**result)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES, metavar="RECIPE")
    parser.add_argument("--against", type=Path, metavar="OTHER")
    parser.add_argument("--turns", type=int, default=5, help=f"of {STEPS_A_TURN} steps each")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*args.serve)
    # Without this check, a wrong folder would time this copy against itself.
    if args.against and not (args.against.is_file() or (args.against / "chainer_det").is_dir()):
        parser.error(f"{args.against} is neither a checkout nor a Python")
    copies = [ROOT, args.against.absolute()] if args.against else [ROOT]
    python = python_with_cupy()
    report = {recipe: measure(recipe, copies, python, args.turns) for recipe in args.only}
    if args.json:
        return print(json.dumps(report, indent=2))
    for recipe, result in report.items():
        print(f"{recipe}: {describe(result)}")
        if args.against:
            print(f"  {result['ratio']:.2f} of the other's: {describe(result['other'])}")


if __name__ == "__main__":
    main()
