"""Small experiments and files for the tests, and ways to run and compare them."""

import contextlib
import html
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import chainer_det
from chainer_det.registry import FAMILIES
from chainer_det.tasks.boxes import Boxes
from chainer_det.tasks.class_masks import ClassMasks
from chainer_det.tasks.shapes import ShapeTask

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")
needs_mpi = pytest.mark.skipif(not MPIEXEC, reason="no mpiexec; install the mpi extra")

# By the name of each family's folder.
FAMILY = {family.onnx_graph.__module__.split(".")[-2]: family for family in FAMILIES}
ALL_MODELS = {name: family.smallest_model for name, family in FAMILY.items()}
MODELS = {name: model for name, model in ALL_MODELS.items() if Boxes in FAMILY[name].tasks}
# Each task that gives boxes a shape, with the family that has a head for it.
SHAPE_TASKS = {
    task.name: name
    for name, family in FAMILY.items()
    for task in family.tasks
    if issubclass(task, ShapeTask)
}

EXPERIMENT = """\
stop: [8, iteration]
device: cpu
model: MODEL
data:
  train: {type: Shapes, length: 10, size: 64}
  valid: {type: Shapes, split: valid, length: 3, size: 64}
  batch_size: 4
  workers: 0
  augment:
    - {type: RandomDistort}
    - {type: RandomExpand, max_ratio: 2}
    - {type: RandomIoUCrop}
    - {type: RandomFlip}
optimizer: {type: MomentumSGD, lr: 1e-2}
extensions:
  lr_drop:
    type: ExponentialShift
    rate: 0.1
    trigger: {type: ManualScheduleTrigger, points: [3, 6], unit: iteration}
  validation: {type: DetectionVOCEvaluator, trigger: [4, iteration]}
  log: {type: LogReport, trigger: [2, iteration]}
  snapshot: {type: snapshot, trigger: [1, iteration]}
"""

CLASSIFIER = """\
stop: [8, iteration]
device: cpu
model: {type: mine.py:MLP}
train_chain: {type: chainer.links.Classifier, predictor: $model}
data:
  train: {type: mine.py:Points}
  valid: {type: mine.py:Points, n: 11, seed: 1}
  batch_size: 4
  workers: 0
optimizer: {type: MomentumSGD, lr: 0.1}
extensions:
  log: {type: LogReport, trigger: [1, iteration]}
  snapshot: {type: snapshot, trigger: [1, iteration]}
"""


class Printed(NamedTuple):
    out: str
    err: str

    @property
    def all(self):
        return self.out + self.err


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), "utf-8")
    return path


def blank_image(path, width=100, height=80):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", (width, height), "grey")
    # Copies leave the training data, so each file gets bytes of its own.
    marks = zlib.crc32(os.fsencode(path))
    image.putdata(
        [(128 + (marks >> bit & 3) * 4,) * 3 for bit in range(0, 32, 2)][: width * height]
    )
    image.save(path, comment=str(marks))
    return path


def masks_for(family):
    """The option that a training set of `Shapes` needs for this family."""
    return " masks: true," if ClassMasks in FAMILY[SHAPE_TASKS.get(family, family)].tasks else ""


def experiment(family="ssd", path="exp.yaml"):
    """`family` may also be one of `SHAPE_TASKS`."""
    task, family = f"task: {family}\n" * (family in SHAPE_TASKS), SHAPE_TASKS.get(family, family)
    text = task + EXPERIMENT.replace("MODEL", ALL_MODELS[family])
    if family not in MODELS:
        text = text.replace("DetectionVOCEvaluator", "Evaluator")
    return write(path, text.replace("length: 10,", f"length: 10,{masks_for(family)}"))


def classifier(path="exp.yaml"):
    shutil.copy(ROOT / "tests" / "user_code.py", "mine.py")
    return write(path, CLASSIFIER)


def build(*overrides, resume=None, config="exp.yaml"):
    if not Path(config).exists():
        experiment()
    return chainer_det.build_trainer(chainer_det.load_config(config, overrides), resume)


def train(out, *overrides, resume=None, config="exp.yaml"):
    trainer = build(f"out={out}", *overrides, resume=resume, config=config)
    trainer.run(show_loop_exception_msg=False)
    return trainer


def read_log(out):
    """Without its times."""
    entries = json.loads(Path(out, "log").read_text(), parse_constant=pytest.fail)
    return [{key: value for key, value in e.items() if "time" not in key} for e in entries]


def logged(out, key):
    return [entry[key] for entry in read_log(out) if key in entry]


def table_after(heading, path):
    """Returns the cells of the first table under this heading of a report."""
    table = Path(path).read_text().split(f">{heading}</h2>")[1].split("</table>")[0]
    rows = re.findall(r"<tr>(.*?)</tr>", table, re.DOTALL)
    return [
        [html.unescape(cell) for cell in re.findall(r"<t[dh].*?>(.*?)</t", row)] for row in rows
    ]


def arrays(path, prefix=""):
    with np.load(path) as file:
        return {key: file[key] for key in file.files if key.startswith(prefix)}


def assert_same_arrays(first, second, tolerance=0):
    assert first and first.keys() == second.keys()
    for key in first:
        np.testing.assert_allclose(first[key], second[key], tolerance, tolerance, err_msg=key)


def assert_same_run(first, second):
    """Bit for bit: the log, the weights, and the optimizer's state at the end."""
    assert read_log(first) == read_log(second)
    last = f"snapshot_iter_{read_log(first)[-1]['iteration']}"
    assert_same_arrays(arrays(f"{first}/model.npz"), arrays(f"{second}/model.npz"))
    assert_same_arrays(
        arrays(f"{first}/{last}", "updater/"), arrays(f"{second}/{last}", "updater/")
    )


def command(*args, ranks=1):
    launcher = [MPIEXEC, "-n", str(ranks)] if ranks > 1 else []
    tool = ROOT / "tools" / f"{args[0]}.py"
    program = [str(tool)] if tool.exists() else ["-m", "chainer_det", args[0]]
    return [*launcher, sys.executable, *program, *map(str, args[1:])]


@contextlib.contextmanager
def started(argv, **options):
    """A process whose output goes to `job.log`. Whatever is left of it is killed afterwards."""
    with open("job.log", "w") as log:
        job = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            **options,
        )
    try:
        yield job
    finally:
        if job.poll() is None:
            for pid in (job.pid, *descendants(job.pid)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            job.wait()


def job_output():
    return Path("job.log").read_text()


def run_tool(*args, ranks=1, status=0, **options):
    with started(command(*args, ranks=ranks), **options) as job:
        assert job.wait(180) == status, job_output()
    return job_output()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, job_output()
        time.sleep(0.01)


def descendants(pid):
    found = []
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, listing.read_text().split()):
                found += [child, *descendants(child)]
    return found


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
