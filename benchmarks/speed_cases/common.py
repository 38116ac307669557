"""The inputs and the clock that all contenders share. Needs NumPy only."""

import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

Array = np.ndarray
Result = dict[str, Any]

N_CLASSES = 20
LR = 1e-5  # Small enough that random weights stay finite.
# `finetune` as `pytorch_anchor_free.py` has it: one stage, Adam, and a last stage that learns.
ONE_STAGE = (
    "model.refine=false",
    f"optimizer={{type: Adam, lr: {LR}}}",
    "parameters.last_stage=null",
)
DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")  # Or "cuda".
ON_GPU = DEVICE != "cpu"
N_THREADS = int(os.environ.get("OMP_NUM_THREADS", "1"))
# If set, a contender waits for a line of input before each turn of so many repeats.
TURN = int(os.environ.get("BENCHMARK_TURN", "0"))


def examples(n: int, height: int, width: int) -> list[tuple[Array, Array, Array]]:
    """HWC uint8 noise with three boxes each."""
    rng = np.random.default_rng(0)
    made = []
    for _ in range(n):
        corner, size = rng.uniform(0, 0.5, (3, 2)), rng.uniform(0.2, 0.5, (3, 2))
        bbox = (np.hstack([corner, corner + size]) * [height, width, height, width]).astype("f")
        pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
        made.append((pixels, bbox, rng.integers(0, N_CLASSES, 3).astype(np.int32)))
    return made


def coco_problem(n_images: int = 5000) -> list[tuple[Array, ...]]:
    """For each image: 7 true boxes and their labels, then 100 detections, labels and scores."""
    rng = np.random.default_rng(0)
    images: list[tuple[Array, ...]] = []
    for _ in range(n_images):
        corner, size = rng.uniform(0, 400, (7, 2)), rng.uniform(8, 200, (7, 2))
        label, of = rng.integers(0, 80, 7), rng.integers(0, 7, 100)
        moved = corner[of] + size[of] * rng.normal(0, 0.15, (100, 2))
        found = np.hstack([moved, moved + size[of] * rng.uniform(0.7, 1.3, (100, 2))])
        found_label = np.where(rng.random(100) < 0.5, label[of], rng.integers(0, 80, 100))
        bbox, score = np.hstack([corner, corner + size]), rng.random(100)
        images.append((bbox.astype("f"), label, found.astype("f"), found_label, score.astype("f")))
    return images


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def median_seconds(work: Callable[[], object], repeats: int, warm_ups: int = 2) -> Result:
    for _ in range(warm_ups):
        work()
    times = []
    for repeat in range(repeats):
        if TURN and repeat % TURN == 0:
            print("waiting", flush=True)
            sys.stdin.readline()
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return {"seconds": statistics.median(times)}


def serve(cases: Mapping[str, Callable[..., Result | None]]) -> None:
    """Run the case named on the command line, and print its result as the last line."""
    imported = megabytes("VmRSS")
    if result := cases[sys.argv[1]](*sys.argv[2:]):
        print(json.dumps(result | {"peak_mb": megabytes("VmHWM"), "imported_mb": imported}))
