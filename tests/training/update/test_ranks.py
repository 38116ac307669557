"""Real mpiexec."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests import support
from tests.support import arrays, assert_same_arrays, experiment, logged, run_tool, train, write

pytestmark = support.needs_mpi

OWN = """\
import os, signal, sys, time
import chainer, numpy as np

RANK = int(os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", 0)))

def failing(trainer):
    if RANK == 1 and trainer.updater.iteration == 2:
        open("failed_at", "w").write(str(time.time()))
        raise KeyError("only here")

def fail():
    return failing

def kill_worker():
    return lambda example: os.kill(os.getpid(), signal.SIGKILL) if RANK == 1 else example

def spoil(model):
    return lambda trainer: RANK == 1 and model.extractor.base[0][0].bn.beta.array.fill(np.nan)

def main_has_had_enough():
    return lambda trainer: RANK == 0 and trainer.updater.iteration == 3

def watch_files():
    def hook(event, arguments):
        on_disk = event in ("open", "os.mkdir", "os.listdir", "os.scandir")
        if RANK and on_disk and "the_run" in str(arguments[0]):
            raise AssertionError(f"rank {RANK} touched {arguments[0]}")
    sys.addaudithook(hook)

class Transposed(chainer.Link):
    '''Its gradient is not contiguous, and one parameter has none on most ranks.'''
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.W = chainer.Parameter(0, (2, 3))
            self.b = chainer.Parameter(0, (1,))

class Loss(chainer.Chain):
    def __init__(self, model):
        super().__init__()
        with self.init_scope():
            self.model = model

    def forward(self, x):
        loss = chainer.functions.sum(self.model.W.T * x.mean(axis=0))
        return loss + self.model.b[0] * 4 / len(x) if x.min() == 0 else loss

def grids():
    return list(np.arange(24, dtype="f").reshape(4, 3, 2))
"""


@pytest.fixture(autouse=True)
def own_components(in_scratch_folder):
    write("own.py", OWN)
    experiment()


def test_two_ranks_agree_with_one_and_resume_exactly_on_any_number():
    experiment("faster_rcnn")
    for i, size in enumerate((64, 40, 90, 70)):  # Of several shapes, so that padding matters.
        support.blank_image(f"{i}.png", size, 50)
    write("a.csv", "".join(f"{i}.png,5,5,30,40,star\n" for i in range(4)))
    both = [
        "data.train=[{type: Shapes, length: 7, size: 64}, {type: CSV, annotations: a.csv}]",
        "optimizer.lr=1e-3",
    ]
    train("one", *both)
    run_tool("train", "exp.yaml", *both, "out=two", "data.workers=1", ranks=2)
    for name in ("snapshot_iter_1", "snapshot_iter_8"):
        assert_same_arrays(
            *(arrays(f"{out}/{name}", "updater/model") for out in ("one", "two")), 2e-4
        )
    np.testing.assert_allclose(logged("two", "main/loss"), logged("one", "main/loss"), 1e-3)

    run_tool("train", "exp.yaml", *both, "out=again", "--resume", "two/snapshot_iter_1", ranks=2)
    support.assert_same_run("two", "again")
    train("two_to_one", *both, resume="two/snapshot_iter_5")
    run_tool(
        "train", "exp.yaml", *both, "out=one_to_two", "--resume", "one/snapshot_iter_5", ranks=2
    )
    for out in ("two_to_one", "one_to_two"):
        assert_same_arrays(arrays(f"{out}/model.npz"), arrays("one/model.npz"), 2e-4)
        assert logged(out, "epoch") == logged("one", "epoch")


@pytest.mark.parametrize("n_images", [2, 21])
def test_the_same_weights_score_the_same_on_any_number_of_ranks(cli, n_images):
    valid = f"data.valid={{type: Shapes, length: {n_images}, size: 64}}"
    overlap = "data.overlap=allow"  # On new images, so short a run would score nothing.
    train(
        "run",
        "stop=[30,iteration]",
        "extensions.lr_drop=null",
        "extensions.snapshot=null",
        valid,
        overlap,
    )
    alone = json.loads(cli("eval", "run", "--json").out)
    assert alone["map"] == logged("run", "validation/main/map")[-1] > 0
    for ranks in (2, 3):
        output = run_tool("eval", "run", "--json", ranks=ranks)
        assert json.JSONDecoder().raw_decode(output, output.index("{"))[0] == alone


def test_three_ranks_with_an_epoch_stop_and_a_folder_that_only_rank_0_sees():
    write("sitecustomize.py", "import own; own.watch_files()")
    options = {"ranks": 3, "env": os.environ | {"PYTHONPATH": os.getcwd()}}
    settings = ["out=the_run", "data.batch_size=3", "data.valid.length=2", "--resume", "latest"]
    output = run_tool("train", "exp.yaml", "stop=[1,epoch]", *settings, **options)
    assert output.count("Finished at iteration 4") == 1
    assert "Finished at iteration 7" in run_tool(
        "train", "exp.yaml", "stop=[2,epoch]", *settings, **options
    )


def test_odd_gradients_are_averaged_too():
    settings = ["model={type: own.py:Transposed}", "train_chain={type: own.py:Loss, model: $model}"]
    settings += [
        "data={train: {type: own.py:grids}, valid: null, augment: []}",
        "optimizer={type: SGD, lr: 1}",
    ]
    run_tool("train", "exp.yaml", *settings, "out=run", "stop=[1,iteration]", ranks=2)
    weights = arrays("run/model.npz")
    assert (-np.arange(9, 15).reshape(3, 2) == weights["W"].T).all() and weights["b"] == -1


@pytest.mark.parametrize(
    ("overrides", "status", "parts"),
    [
        (
            ["extensions.x={type: own.py:fail, ranks: all}"],
            1,
            ["rank 1 of 2 failed", "KeyError: 'only here'"],
        ),
        (
            ["data.workers=1", "data.augment=[{type: own.py:kill_worker}]"],
            1,
            ["rank 1 of 2", "a loader worker"],
        ),
        (
            ["extensions.x={type: own.py:spoil, model: $model, ranks: all}"],
            1,
            ["not finite at iteration 2 on rank"],
        ),
        (["optimizer.momentun=1"], 2, ["did you mean momentum"]),
        (["data.batch_size=3"], 2, ["batch_size=2 or 4"]),
        (["--resume", "nothing"], 2, ["nothing: no such file"]),
        (["--resumee"], 2, ["unrecognized arguments"]),
        (["stop={type: own.py:main_has_had_enough}"], 0, ["Stopped early at iteration 3", "mAP"]),
    ],
    ids=["exception", "worker", "nan", "config", "batch", "snapshot", "argument", "early stop"],
)
def test_what_happens_on_one_rank_ends_all_with_one_message(overrides, status, parts):
    output = run_tool("train", "exp.yaml", *overrides, ranks=2, status=status)
    assert [output.count(part) for part in parts] == [1] * len(parts), output
    if Path("failed_at").exists():
        assert time.time() - float(Path("failed_at").read_text()) < 15


def test_an_exception_in_a_python_script_ends_the_job_too():
    script = """\
        import chainer_det, own
        trainer = chainer_det.build_trainer(chainer_det.load_config("exp.yaml"))
        trainer.extend(own.failing)
        trainer.run()
        """
    with support.started(
        [support.MPIEXEC, "-n", "2", sys.executable, write("script.py", script)]
    ) as job:
        assert job.wait(60) == 1
    assert "rank 1 of 2 failed" in support.job_output()


def test_a_launcher_of_another_mpi_is_detected():
    """Such a launcher sets its own variables, which the library ignores."""
    foreign = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
    output = run_tool("train", "exp.yaml", status=2, env=os.environ | foreign)
    assert "each believes it is alone" in output and not Path("runs").exists()
