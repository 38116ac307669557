"""Kills a training run at random moments, resumes it, and compares it with an unbroken run.

    python benchmarks/kill_and_resume.py [--kills 50] [--kills-on-two-ranks 20]

Every process of the job gets SIGKILL. A snapshot is written in each iteration, so that many kills
land within a write. A run is killed again and again until it finishes; it is then compared, and
another is started until all kills are spent.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CONFIG = """\
extends: quickstart
stop: [{length}, iteration]
model: {{insize: 64, backbone: {{width: 8}}, extra_channels: 32}}
data:
  train: {{type: Shapes, length: 22, size: 64}}
  valid: {{type: Shapes, split: valid, length: 4, size: 64}}
  batch_size: 4
  augment: [{{type: RandomDistort}}, {{type: RandomExpand}}, {{type: RandomIoUCrop}}]
extensions:
  validation: {{trigger: [10, iteration]}}
  log: {{trigger: [3, iteration]}}
  snapshot: {{trigger: [1, iteration], keep: 2}}
  plot: null
  pictures: null
"""


def descendants(pid: int) -> list[int]:
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found += [child, *descendants(child)]
    return found


def train(config: Path, out: Path, n_ranks: int, kill_after: float | None = None) -> bool:
    """Returns whether the job was killed, which happens `kill_after` seconds into its training."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    launcher = [str(mpiexec) if mpiexec.exists() else "mpiexec", "-n", str(n_ranks)]
    command = [
        sys.executable,
        "-m",
        "chainer_det",
        "train",
        str(config),
        f"out={out}",
        "--resume",
        "latest",
    ]
    with subprocess.Popen(
        launcher * (n_ranks > 1) + command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        assert job.stdout
        output, killed = "", False
        while kill_after is not None and (line := job.stdout.readline()):
            output += line
            # The first of these is printed before the run folder is written to.
            if line.startswith(("Resuming", "There is no snapshot")):
                time.sleep(kill_after)
                killed = job.poll() is None
                for pid in (job.pid, *descendants(job.pid)) if killed else ():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                break
        output += job.stdout.read()
    if job.returncode and not killed:
        raise SystemExit(f"{output}\nthe job failed with status {job.returncode}")
    return killed


def outcome(out: Path, length: int) -> dict[str, object]:
    """All weights, the optimizer's state, and the log less its times."""
    log = json.loads((out / "log").read_text())
    found: dict[str, object] = {
        "log": [{k: v for k, v in e.items() if "time" not in k} for e in log]
    }
    for name in ("model.npz", "best.npz", f"snapshot_iter_{length}"):
        with np.load(out / name) as arrays:
            keys = [k for k in arrays.files if name.endswith(".npz") or k.startswith("updater/")]
            found |= {f"{name}:{key}": arrays[key].tobytes() for key in keys}
    return found


def trial(folder: Path, n_ranks: int, n_kills: int, length: int, rng: random.Random) -> None:
    config = folder / "config.yml"
    config.write_text(CONFIG.format(length=length))
    train(config, folder / "unbroken", n_ranks)
    expected = outcome(folder / "unbroken", length)
    seconds = json.loads((folder / "unbroken" / "log").read_text())[-1]["elapsed_time"]
    spent = n_runs = n_within_writes = 0
    while spent < n_kills:
        n_runs += 1
        out = folder / f"run{n_runs}"
        while train(
            config, out, n_ranks, rng.uniform(0, 0.6 * seconds) if spent < n_kills else None
        ):
            spent += 1
            n_within_writes += any(out.glob(".*.partial"))
        found = outcome(out, length)
        if found != expected:
            different = [key for key in expected if found.get(key) != expected[key]]
            raise SystemExit(f"{n_ranks} rank(s), run {n_runs}: differs in {different[:5]}")
    print(
        f"{n_ranks} rank(s): {spent} kills ({n_within_writes} within a write) over {n_runs} runs; "
        "each ended bit-identical to the unbroken run",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--kills-on-two-ranks", type=int, default=20)
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for n_ranks, n_kills in ((1, args.kills), (2, args.kills_on_two_ranks)):
        if n_kills:
            with tempfile.TemporaryDirectory() as folder:
                trial(Path(folder), n_ranks, n_kills, args.iterations, random.Random(args.seed))


if __name__ == "__main__":
    main()
