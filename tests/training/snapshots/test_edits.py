"""Edits before a resume: other sizes, another evaluator, and a step back."""

import json
import logging
import shutil
import tarfile
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.data.loading.order import BatchOrder, Stage
from chainer_det.training.access import extensions_of
from chainer_det.training.snapshots.saving import BestModel
from chainer_det.training.timing.timeline import Timeline
from chainer_det.training.timing.triggers import IntervalTrigger
from tests.support import ROOT, arrays, assert_same_arrays, build, classifier, logged, train
from tests.training.reporting.test_extensions import events

VALIDATION = "extensions.validation={type: Evaluator, trigger: [2, iteration]}"


@pytest.fixture(autouse=True)
def config(caplog):
    caplog.set_level(logging.INFO, "chainer_det")
    classifier()


def rates_by_epoch(out):
    """The rate of each update, by the epoch at which the update began."""
    starts = [0, *logged(out, "detail")]
    return dict(zip((round(epoch, 6) for epoch in starts), logged(out, "lr")))


@pytest.mark.parametrize(
    "stop", [["stop=[3,epoch]"], ["stop=[9,iteration]", "reference_batch_size=8"]]
)
def test_schedules_keep_their_place_in_epochs_over_two_resumes(stop):
    Path("detail.py").write_text("def of(trainer): return trainer.updater.epoch_detail")
    settings = [
        *stop,
        "data.batch_size=8",
        "extensions.d={type: observe_value, observation_key: detail, target_func: detail.py:of}",
        "extensions.warmup={type: Warmup, length: [5, iteration]}",
        "extensions.decay={type: CosineAnnealing}",
        "extensions.drop={type: ExponentialShift, rate: 0.5, trigger: [0.5, run]}",
        "extensions.step={type: ExponentialShift, rate: 0.9, trigger: [4, iteration]}",
    ]
    train("whole", *settings)
    train("b", *settings, "data.batch_size=4", resume="whole/snapshot_iter_2")
    train("c", *settings, "data.train.n=48", resume="b/snapshot_iter_4")
    train("d", *settings, "data.train.n=48", resume="c/snapshot_iter_7")
    whole = rates_by_epoch("whole")
    for out in "cd":
        rates = rates_by_epoch(out)
        rates[0.666667] *= 2 if len(stop) == 2 else 1  # The linear scaling rule, at batch 4.
        assert {epoch: rates[epoch] for epoch in whole} == pytest.approx(whole)
        assert logged(out, "detail")[-1] == 3


def test_a_stop_in_iterations_still_counts_updates_and_nothing_jumps():
    settings = [
        "extensions.a={type: LinearShift}",
        "extensions.b={type: Warmup, length: [1, epoch], start_factor: 0}",
    ]
    train("whole", *settings)
    train("run", *settings, "data.batch_size=2", resume="whole/snapshot_iter_3")
    epochs = [0, 2, 4, 6, 7, 8, 9, 10]
    assert logged("run", "lr") == pytest.approx(
        [0.1 * (1 - t / 8) * e / 12 for t, e in enumerate(epochs)]
    )


def test_rules_and_until_keep_their_place_in_epochs():
    Path("same.py").write_text("def step(): return lambda example: example")
    settings = [
        "stop=[2,epoch]",
        "parameters.f={match: /hidden, freeze: true, until: [4, iteration]}",
        "data.augment=[{type: same.py:step, until: [0.5, run]}]",
    ]
    train("whole", *settings)
    trainer = train("run", *settings, "data.batch_size=2", resume="whole/snapshot_iter_2")
    key = "updater/model:main/predictor/hidden/W"
    first, last_frozen, thawed = (arrays(f"run/snapshot_iter_{t}")[key] for t in (3, 6, 7))
    assert (first == last_frozen).all() and (first != thawed).any()
    assert trainer.updater.get_iterator("main").pipeline.augment[0].end() == 2 + 8


@given(st.integers(5, 30), st.integers(1, 9), st.integers(1, 9), st.integers(1, 3))
def test_a_resized_run_reaches_its_end_in_its_last_iteration(n, old_batch, new_batch, at):
    order = BatchOrder(n, new_batch)
    order.continue_from(at, Fraction(at * old_batch, n))
    order.earlier_stages = [Stage(at, at * old_batch, n, old_batch)]
    timeline = Timeline(order, (6, "epoch"))
    counts = [IntervalTrigger(1, "run").count(timeline, t) for t in range(timeline.length + 1)]
    assert counts == [0] * timeline.length + [1]
    assert order.epoch_at(timeline.length - 1) < 6 <= order.epoch_at(timeline.length)


EARLY = "stop={type: EarlyStoppingTrigger, monitor: validation/main/loss, patience: 2, max_trigger: [20, iteration]}"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("data.valid.seed=2", "data.valid"),
        (
            "extensions.validation.converter=chainer.dataset.concat_examples",
            "extensions.validation",
        ),
        ("extensions.validation.trigger=[1,iteration]", None),
    ],
)
def test_another_measure_resets_the_records_and_keeps_the_old_best(caplog, edit, cause):
    settings = [VALIDATION, EARLY, "optimizer.lr=0", "extensions.top={type: snapshot_object}"]
    settings.append("extensions.top.trigger={type: MinValueTrigger, key: validation/main/loss}")
    assert train("run", *settings).updater.iteration == 6
    best = Path("run/best.npz").read_bytes()
    assert train("run", *settings, edit, resume="latest").updater.iteration == (12 if cause else 6)
    assert (
        (f"{cause} has changed" in caplog.text)
        == Path("run/model_iter_8.npz").exists()
        == bool(cause)
    )
    assert [file.read_bytes() for file in Path("run").glob("earlier/*/best.npz")] == (
        [best] if cause else []
    )


@pytest.mark.parametrize(
    ("edit", "resets"),
    [
        ("data.valid.length=4", True),
        ("extensions.validation.type=DetectionCOCOEvaluator", True),
        ("extensions.validation.use_07_metric=true", True),
        ("extensions.validation.use_07_metric=false", False),
    ],
)
def test_which_edits_of_a_detectors_validation_count(caplog, edit, resets):
    Path("exp.yaml").unlink()
    train("run", "stop=[1,iteration]")
    best = build("out=run", edit, resume="latest").get_extension("best")
    assert (not best.weights) == ("no longer counts" in caplog.text) == resets


def test_an_early_stopped_run_gives_advice_that_works(cli):
    command = [
        "train",
        "exp.yaml",
        "out=run",
        VALIDATION,
        EARLY,
        "optimizer.lr=0",
        "--resume",
        "latest",
    ]
    assert "stop.patience=4" in cli(*command).out and "stop.patience=4" in cli(*command).out
    assert "Stopped early at iteration 10" in cli(*command, "stop.patience=4").out


def names(folder):
    return {file.name for file in Path(folder).iterdir()} - {".lock", "config.yaml", "run.json"}


def test_a_step_back_sets_the_abandoned_future_aside_before_training(caplog):
    settings = [VALIDATION, "extensions.w={type: snapshot_object, trigger: [3, iteration]}"]
    settings.append("extensions.board={type: TensorBoard}")
    train("run", *settings)
    shutil.copytree("run", "before")
    trainer = build("out=run", *settings, "optimizer.lr=0.01", resume="run/snapshot_iter_5")
    (aside,) = Path("run/earlier").iterdir()
    moved = {
        "log",
        "model.npz",
        "best.npz",
        "model_iter_6.npz",
        *(f"snapshot_iter_{t}" for t in (6, 7, 8)),
    }
    assert names(aside) == moved | {"tensorboard"} and not names("run") & moved
    assert all((aside / n).read_bytes() == Path("before", n).read_bytes() for n in moved)
    assert str(aside) in caplog.text and "model_iter_3.npz" in names("run")
    assert build("out=run", *settings, "optimizer.lr=0.01", resume="latest").updater.iteration == 5
    trainer.run()
    assert logged("run", "lr") == [0.1] * 5 + [0.01] * 3
    rates = [
        v.simple_value for e in events("run/tensorboard") for v in e.summary.value if v.tag == "lr"
    ]
    assert rates == pytest.approx(logged("run", "lr"))

    # And back to the first history, from where it was put.
    train("run", *settings, "stop=[9,iteration]", resume=aside / "snapshot_iter_8")
    assert logged("run", "lr") == [0.1] * 9
    assert_same_arrays(*(arrays(f"{out}/snapshot_iter_8", "updater/") for out in ("run", "before")))
    assert not Path("run/snapshot_iter_7").exists()


def test_a_step_back_that_was_killed_halfway_is_completed(monkeypatch):
    train("run")
    move, moved = shutil.move, []

    def dying(*paths):
        if len(moved) == 2:
            raise KeyboardInterrupt
        moved.append(move(*paths))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", dying)
        build("out=run", resume="run/snapshot_iter_2")
    assert build("out=run", resume="latest").updater.iteration == 2
    assert len(json.loads(next(Path("run").glob("earlier/*/log")).read_text())) == 8


@pytest.mark.parametrize(
    ("edit", "resets"), [([], False), (["extensions.validation.iou_thresh=0.7"], True)]
)
def test_a_run_of_the_first_release_keeps_its_record_unless_edited(caplog, edit, resets):
    with tarfile.open(ROOT / "tests/release/fixtures/894f517/ssd.tar.xz") as archive:
        archive.extractall(filter="data")
    trainer = build("out=run", "stop=[6,iteration]", *edit, resume="latest")
    (best,) = extensions_of(trainer, BestModel)
    assert (not best.weights) == ("no longer counts" in caplog.text) == resets
