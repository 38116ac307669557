import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

from chainer_det.errors import UserError
from tests.support import (
    arrays,
    assert_same_arrays,
    assert_same_run,
    build,
    experiment,
    logged,
    read_log,
    train,
    write,
)

SCRIPTED = """\
import chainer

def score(values):
    def report(trainer):
        chainer.report({"val/main/map": float(values[trainer.updater.iteration - 1])})
    return report
"""


@pytest.fixture(autouse=True)
def messages(caplog):
    caplog.set_level(logging.INFO, "chainer_det")


def scripted(values):
    write("own.py", SCRIPTED)
    return [
        "extensions.validation=null",
        f"extensions.val={{type: own.py:score, values: {values}, ranks: all, priority: 300}}",
    ]


@pytest.mark.parametrize("family", ["ssd", "faster_rcnn"])
def test_a_resume_from_any_iteration_is_bit_identical(family):
    """The milestones are 3 and 6, and an epoch is two and a half iterations."""
    experiment(family)
    train("whole", "data.workers=2")
    for iteration in range(1, 8):
        out = f"from{iteration}"
        train(out, f"data.workers={iteration % 3}", resume=f"whole/snapshot_iter_{iteration}")
        assert_same_run("whole", out)
        assert_same_arrays(arrays("whole/best.npz"), arrays(f"{out}/best.npz"))
    assert logged("from7", "lr") == pytest.approx([1e-2, 1e-3, 1e-3, 1e-4])


@pytest.mark.parametrize("stop", [1, 3, 4, 6])
def test_a_later_stop_leaves_no_trace_of_the_earlier(stop):
    train("whole")
    train("split", f"stop=[{stop},iteration]")
    last = read_log("split")[-1]
    assert last["iteration"] == stop and "validation/main/map" in last
    train("split", resume="latest")
    assert_same_run("whole", "split")


def test_taking_snapshots_changes_nothing_and_the_seed_does():
    train("with", "data.workers=1")
    train("without", "extensions.snapshot=null")
    assert_same_run("with", "without")
    train("other", "seed=1")
    assert logged("other", "main/loss") != logged("with", "main/loss")


def test_an_own_model_with_dropout_and_lazy_shapes_resumes_exactly():
    write(
        "own.py",
        """\
        import chainer, numpy as np
        import chainer.functions as F, chainer.links as L

        def network():
            return chainer.Sequential(L.Linear(9), F.dropout, F.relu, L.Linear(3))

        def points():
            return [(np.float32([i, i % 3]), np.int32(i % 3)) for i in range(10)]

        def jitter():
            return lambda example: (example[0] + np.float32(np.random.normal()), example[1])
        """,
    )
    settings = [
        "model={type: own.py:network}",
        "train_chain={type: chainer.links.Classifier, predictor: $model}",
        "data={train: {type: own.py:points}, valid: null, augment: [{type: own.py:jitter}]}",
        "hooks=[{type: GradientNoise, eta: 0.01}]",
    ]
    train("whole", *settings)
    train("split", *settings, "data.workers=2", resume="whole/snapshot_iter_3")
    assert_same_run("whole", "split")
    assert len(logged("whole", "main/accuracy")) == 4


@pytest.mark.parametrize(
    ("edit", "shown", "rates"),
    [
        ("optimizer.lr=0.02", "optimizer.lr: 0.01 -> 0.02", [2e-3, 2e-4]),
        ("extensions.lr_drop.trigger.points=[1,2,7]", "points: [3, 6] -> [1, 2, 7]", [1e-4, 1e-5]),
        ("extensions.lr_drop=null", "extensions.lr_drop: {type: Exp", [1e-2, 1e-2]),
        (
            "extensions.w={type: Warmup, length: [10, iteration], start_factor: 0}",
            "w: null ->",
            [5e-4, 7e-5],
        ),
    ],
)
def test_edits_act_as_if_the_config_had_always_said_so(caplog, edit, shown, rates):
    train("run", "stop=[4,iteration]")
    train("run", edit, resume="latest")
    assert logged("run", "lr") == pytest.approx([1e-2, 1e-3, *rates])
    assert shown in caplog.text and "stop: [4, iteration] -> [8, iteration]" in caplog.text


def test_extensions_can_be_added_removed_and_renamed():
    train("run", "stop=[4,iteration]")
    edits = ["extensions.validation=null", "extensions.coco={type: DetectionCOCOEvaluator}"]
    edits += ["extensions.log=null", "extensions.diary={type: LogReport, trigger: [2, iteration]}"]
    train("run", *edits, resume="latest")
    assert logged("run", "iteration") == [2, 4, 5, 6, 8]
    assert (
        len(logged("run", "validation/main/map")) == 1 and len(logged("run", "coco/main/ap50")) == 2
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("model.backbone.width=6", r"model\.backbone\.width: 4 -> 6.*the model's shape"),
        ("data.classes=[star,circle]", "the classes: circle, .* -> star, circle"),
        ("optimizer={type: SGD}", r"optimizer\.type: Adam -> SGD"),
        ("optimizer.amsgrad=true", r"optimizer\.amsgrad"),
    ],
)
def test_edits_that_cannot_hold_are_refused_by_name(edit, message):
    train("run", "optimizer.type=Adam", "stop=[1,iteration]")
    before = {file: file.read_bytes() for file in Path("run").iterdir()}
    with pytest.raises(UserError, match=f"(?s){message}.*`weights: run/snapshot_iter_1`"):
        train("run", "optimizer.type=Adam", edit, resume="latest")
    assert {file: file.read_bytes() for file in Path("run").iterdir()} == before


@pytest.mark.parametrize(
    ("edit", "announced", "last"),
    [
        ("data.batch_size=2", "batch size: 4 -> 2", 11),
        ("data.train.length=20", "images: 10 -> 20", 11),
    ],
)
def test_other_data_keeps_the_epoch_position(caplog, edit, announced, last):
    train("run", "stop=[4,iteration]")
    train("run", "stop=[3,epoch]", edit, resume="latest")
    assert f"{announced}; going on from epoch 1.60" in caplog.text
    assert (read_log("run")[-1]["iteration"], read_log("run")[-1]["epoch"]) == (last, 3)


@pytest.mark.parametrize("stop", [7, 8])
def test_a_finished_run_says_so_and_trains_nothing(cli, stop):
    train("run")
    before = {file: file.stat().st_mtime_ns for file in Path("run").iterdir()}
    printed = cli("train", "exp.yaml", "out=run", "--resume", "latest", f"stop=[{stop},iteration]")
    assert "already finished, at iteration 8" in printed.out
    assert {file: file.stat().st_mtime_ns for file in Path("run").iterdir()} == before


def test_early_stopping_and_the_best_model_survive():
    settings = [
        *scripted(["nan", 0.2, 0.5, 0.4, 0.3, 0.45, 0.9, 0.9]),
        "stop={type: EarlyStoppingTrigger, monitor: val/main/map, max_trigger: [8, iteration]}",
        "extensions.best={type: BestModel, key: val/main/map}",
        "extensions.top={type: snapshot_object}",
        "extensions.top.trigger={type: MaxValueTrigger, key: val/main/map}",
    ]
    assert train("whole", *settings).updater.iteration == 6
    assert sorted(file.name for file in Path("whole").glob("model_*")) == [
        "model_iter_2.npz",
        "model_iter_3.npz",
    ]
    assert train("split", *settings, resume="whole/snapshot_iter_5").updater.iteration == 6
    assert not list(Path("split").glob("model_*"))
    assert_same_arrays(arrays("split/best.npz"), arrays("whole/model_iter_3.npz"))
    assert train("split", *settings, resume="latest").updater.iteration == 6
    assert train("split", *settings, "stop.patience=4", resume="latest").updater.iteration == 8


def test_a_misspelt_key_to_watch_is_refused():
    with pytest.raises(UserError, match="did you mean map"):
        build("stop={type: EarlyStoppingTrigger, monitor: validation/main/mAP}")
    with pytest.raises(UserError, match="no extension is called val"):
        build("extensions.best={type: BestModel, key: val/main/map}")


def test_scores_are_not_averaged_and_losses_are():
    train("each", "extensions.log.trigger=[1,iteration]")
    train("run", *scripted([0.3, 0.4] * 4), "extensions.log.trigger=[4,iteration]")
    assert logged("run", "val/main/map") == [0.3, 0.4] * 4
    assert logged("run", "main/loss")[7] == pytest.approx(np.mean(logged("each", "main/loss")[4:]))


def test_the_saved_config_repeats_and_resumes_the_run_after_its_sources_are_gone(cli):
    write("src/helper_of_own.py", "WIDTH = 4")
    write(
        "src/own.py",
        """\
        from chainer_det.models.backbones.tiny import Tiny
        from helper_of_own import WIDTH

        def backbone():
            return Tiny(WIDTH)
        """,
    )
    experiment(path="src/base.yaml")
    write("src/exp.yaml", "extends: base.yaml\nmodel: {backbone: {type: own.py:backbone}}")
    train("first", "stop=[5,iteration]", config="src/exp.yaml")
    shutil.rmtree("src")
    Path("first").rename("moved")
    assert {"own.py", "helper_of_own.py"} <= {file.name for file in Path("moved").iterdir()}
    cli("train", "moved/config.yaml", "--resume", "latest", "stop=[8,iteration]")
    cli("train", "moved/config.yaml")
    (repeated,) = Path("runs/exp").iterdir()
    assert_same_run("moved", repeated)


@pytest.mark.parametrize("source", ["old", "old/snapshot_iter_8", "old/model.npz"])
def test_weights_start_a_new_run_and_match_classes_by_name(caplog, source):
    train("old")
    trainer = build(f"weights={source}", "data.classes=[star,circle]", "model.extra_channels=6")
    assert trainer.updater.iteration == 0
    model, old = trainer.updater.get_optimizer("main").target.model, arrays("old/model.npz")
    np.testing.assert_array_equal(
        model.extractor.base[0][0].bn.avg_var, old["extractor/base/0/0/bn/avg_var"]
    )
    rows = old["multibox/conf/0/b"].reshape(4, 6)[:, [0, 4, 1]]
    np.testing.assert_array_equal(model.multibox.conf[0].b.array.reshape(4, 3), rows)
    assert "head rows kept for star, circle" in caplog.text


def test_weights_that_do_not_fit_fail():
    np.savez("other.npz", W=np.ones(3))
    with pytest.raises(UserError, match=r"weights: .*other\.npz: no array of the backbone fits"):
        build("weights=other.npz", "out=run")
    assert not Path("run").exists()
