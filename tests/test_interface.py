"""The whole job from Python, with settings as ordinary values."""

import json
import logging
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chainer_det
from chainer_det.config.inheritance import Argument, apply_overrides
from chainer_det.config.tree import Section, plain
from chainer_det.errors import UserError
from tests.support import ROOT, experiment, write

SCALARS = (
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-1e9, 1e9) | st.text(max_size=6)
)


@given(
    st.recursive(
        SCALARS,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    )
)
def test_an_argument_keeps_its_value(value):
    apply_overrides(tree := Section(), [Argument("key", value)])
    assert plain(tree) == {"key": value}


def test_the_run_is_taken_by_the_other_functions(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("chainer_det"), "propagate", False)  # As in a notebook.
    run = chainer_det.train(
        experiment("anchor_free"), stop=(np.int64(2), "iteration"), tiles="auto", out=Path("a b")
    )
    printed = capsys.readouterr().out
    assert "Chosen for this data: tiles=null" in printed and "Finished at iteration 2" in printed
    assert run.path == Path("a b") and run.log[-1]["iteration"] == 2
    other = {"valid": {"type": "Shapes", "split": "other", "length": 2}}
    assert chainer_det.evaluate(run, data=other)["images"] == 2
    assert chainer_det.check(run)["train"]["images"] == 10
    assert chainer_det.load_detector(run).label_names[0] == "circle"
    with pytest.raises(UserError, match='Continue it with `resume="latest"`'):
        chainer_det.train(run, out=run)
    assert chainer_det.train(run, "latest", stop=[3, "iteration"]).log[-1]["iteration"] == 3


def test_an_error_names_the_argument():
    with pytest.raises(UserError, match=r"the argument `optimizer`: optimizer.rl: unknown"):
        chainer_det.train(experiment(), optimizer={"rl": 1})


def test_an_interrupt_saves_the_run_and_goes_on():
    write("stop.py", "import signal\ndef hook():\n    return lambda _: signal.raise_signal(2)\n")
    before = signal.getsignal(signal.SIGINT)
    hook = {"type": "stop.py:hook", "ranks": "all", "trigger": (2, "iteration"), "priority": 400}
    with pytest.raises(KeyboardInterrupt):
        chainer_det.train(experiment(), out="run", extensions={"hook": hook})
    assert Path("run/snapshot_iter_2").exists() and signal.getsignal(signal.SIGINT) is before


def test_check_estimates_the_minutes_from_timed_steps(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("chainer_det.builder.estimate.time", type(time)("time"))
    monkeypatch.setattr(
        "chainer_det.builder.estimate.time.perf_counter", lambda: next(ticks), raising=False
    )
    settings = {"data": {"batch_size": 8, "valid": None}}
    # A timed step of 4 images takes one second.
    assert chainer_det.check(experiment(), stop=(600, "iteration"), **settings)["minutes"] == 20
    assert chainer_det.check(experiment(), stop=(2, "hour"))["minutes"] == 120


def test_the_notebook_runs():
    cells = json.loads((ROOT / "examples/tour.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    data = {
        "train": {"type": "Shapes", "length": 8},
        "valid": {"type": "Shapes", "split": "v", "length": 2},
    }
    small = {"stop": (2, "iteration"), "data": data | {"batch_size": 2, "workers": 0}}
    assert '{"stop": (2, "minute")}' in code
    exec(code.replace('{"stop": (2, "minute")}', repr(small)), names := {})
    assert Path("shapes.onnx").exists() and names["result"]._repr_png_().startswith(b"\x89PNG")
