import json
from unittest import mock

import chainer
import numpy as np
import pytest

from chainer_det.errors import RunError
from chainer_det.kernels.half import half_precision
from chainer_det.kernels.plug import use_kernels
from chainer_det.models.train_chain import TrainChain
from chainer_det.models.weights.npz import arrays_of
from chainer_det.training.update import loss_scaling
from tests.support import (
    ALL_MODELS,
    arrays,
    assert_same_arrays,
    assert_same_run,
    blank_image,
    build,
    classifier,
    experiment,
    logged,
    masks_for,
    needs_mpi,
    run_tool,
    train,
    write,
)

FROZEN_NORMS = "parameters.norms={match: '*/bn', freeze: true}"
MODEL = "updater/model:main/"


def weights(run, iteration):
    return arrays(f"{run}/snapshot_iter_{iteration}", MODEL)


IN_PARTS = ("data.batch_size=2", "updater={type: StandardUpdater, accumulate: 2}")


def first_gradients(*overrides):
    """Of a batch whose images differ in shape, and of which one has no box and no mask."""
    for i, width in enumerate((40, 90)):
        blank_image(f"{i}.png", width, 50)
    write("a.csv", "0.png,5,5,30,40,star\n1.png,,,,,\n")
    trainer = build("out=run", "data.valid=null", "extensions=null", "optimizer.lr=0", *overrides)
    with use_kernels(), trainer.reporter.scope(reports := {}):
        trainer.updater.update()
    trainer.get_extension("snapshot")._run.release()
    chain = trainer.updater.get_optimizer("main").target
    gradients = {path: p.grad for path, p in chain.namedparams() if p.grad is not None}
    return gradients, reports, arrays_of(chain)


def uneven_data(family):
    shapes = f"{{type: Shapes, length: 2,{masks_for(family)} size: 64}}"
    return f"data.train=[{shapes}, {{type: CSV, annotations: a.csv}}]"


@pytest.mark.parametrize("family", ALL_MODELS)
def test_accumulation_equals_the_larger_batch(family):
    experiment(family)
    common = [FROZEN_NORMS, uneven_data(family)]
    (whole, reports, _), (parts, part_reports, _) = (
        first_gradients(*common, *more) for more in ((), IN_PARTS)
    )
    assert part_reports == pytest.approx(reports, 1e-4) and whole.keys() == parts.keys()
    for path, gradient in whole.items():
        assert np.abs(parts[path] - gradient).max() <= 1e-3 * np.abs(gradient).max(), path


def test_the_pass_that_finds_the_normalisers_leaves_no_trace():
    experiment("anchor_free")
    *_, counted = first_gradients(*IN_PARTS)
    known = dict.fromkeys(("score", "box", "choice", "refined", "sides"), 1)
    with mock.patch.object(TrainChain, "known_normalisers", return_value=known):
        assert_same_arrays(counted, first_gradients(*IN_PARTS)[2])


@needs_mpi
def test_parts_on_two_ranks_equal_the_larger_batch():
    experiment("anchor_free")
    common = (FROZEN_NORMS, "stop=[2,iteration]", "extensions.validation=null")
    train("whole", *common)
    run_tool("train", "exp.yaml", "out=parts", *common, *IN_PARTS, ranks=2)
    assert_same_arrays(arrays("whole/model.npz"), arrays("parts/model.npz"), 1e-5)
    assert logged("parts", "main/loss") == pytest.approx(logged("whole", "main/loss"), 1e-5)


def test_the_moving_average_is_what_is_scored_and_saved():
    classifier()
    scored = "extensions.validation={type: Evaluator}"
    train("plain")
    train("run", "updater={type: StandardUpdater, moving_average: 0.3}", scored)
    assert_same_arrays(weights("run", 8), weights("plain", 8))
    key = f"{MODEL}predictor/out/W"
    average = weights("plain", 1)[key]
    for t in range(1, 8):
        decay = min(0.3, (1 + t) / (10 + t))
        average = decay * average + (1 - decay) * weights("plain", t + 1)[key]
    np.testing.assert_allclose(arrays("run/model.npz")["out/W"], average, 1e-5, 1e-7)
    train("again", "weights=run", "stop=[1,iteration]", "optimizer.lr=0", scored)
    assert logged("run", "validation/main/loss")[-1] == logged("again", "validation/main/loss")[-1]


EVERYTHING = (
    "precision=mixed16",
    "loss_scale={type: dynamic, interval: 2}",
    "data.batch_size=2",
    "updater={type: StandardUpdater, accumulate: 2, moving_average: 0.9}",
    "parameters.turns={match: /extractor/base, freeze: true, cycle: [4, iteration], until: [2, iteration]}",
    "data.augment=[{type: Mosaic, until: [-3, iteration]}, {type: MixUp}, {type: PCALighting}]",
    "data.test={type: Shapes, split: test, length: 3, size: 64}",
    "extensions.loss={type: Evaluator, trigger: [4, iteration], before_training: true}",
    "extensions.statistics={type: ParameterStatistics, links: [multibox.loc.0], trigger: [6, iteration]}",
    "train_chain={type: SSDTrainChain, matching: adaptive, box_loss: giou}",
    "reference_batch_size=4",
)  # fmt: skip


def test_all_of_it_resumes_exactly(monkeypatch):
    monkeypatch.setattr(loss_scaling, "FIRST_SCALE", 2.0**17)
    experiment()
    train("whole", *EVERYTHING)
    assert len(set(logged("whole", "loss_scale"))) > 1
    for iteration in (1, 5):
        train(f"from{iteration}", *EVERYTHING, resume=f"whole/snapshot_iter_{iteration}")
        assert_same_run("whole", f"from{iteration}")


@needs_mpi
def test_all_of_it_agrees_on_two_ranks():
    experiment()
    settings = (*EVERYTHING[2:], "loss_scale=64", "stop=[5,iteration]", "optimizer.lr=1e-3")
    train("one", *settings)
    run_tool("train", "exp.yaml", "out=two", *settings, ranks=2)
    assert_same_arrays(arrays("one/model.npz"), arrays("two/model.npz"), 2e-3)
    for key in ("loss/main/loss", "test/main/map"):
        assert logged("two", key) == pytest.approx(logged("one", key), 1e-2, 1e-3)


@pytest.mark.parametrize("kernels", ["fast", "stock"])
def test_half_precision_rounds_as_float16_does(kernels):
    rng = np.random.default_rng(0)
    x, W = (chainer.Variable(rng.normal(size=s).astype("f")) for s in ((2, 3, 5, 5), (4, 3, 3, 3)))
    exact = chainer.functions.convolution_2d(x, W).array
    with use_kernels(kernels), half_precision():
        y = chainer.functions.convolution_2d(x, W)
    chainer.functions.sum(y).backward()
    assert (y.dtype, W.grad.dtype) == (np.float16, np.float32)
    assert (W.grad == W.grad.astype("e")).all()
    assert 0 < np.abs(y.array - exact).max() < 0.02


@pytest.mark.parametrize("family", ["ssd", "faster_rcnn"])
def test_mixed16_follows_float32_and_keeps_float32_weights(family):
    experiment(family)
    train("full", "stop=[2,iteration]")
    train("half", "stop=[2,iteration]", "precision=mixed16", "loss_scale=128")
    full, half = logged("full", "main/loss"), logged("half", "main/loss")
    assert half != full and half == pytest.approx(full, 0.05)
    assert logged("half", "loss_scale") == [128] and logged("half", "validation/main/map")
    assert {a.dtype for a in weights("half", 2).values() if a.ndim} == {np.dtype("f")}


def test_hooks_see_unscaled_gradients():
    classifier()
    hooks = (
        "hooks=[{type: GradientClipping, threshold: 0.1}]",
        "parameters.decay={match: '*', hooks: [{type: WeightDecay, rate: 0.1}]}",
    )
    train("plain", *hooks)
    train("scaled", *hooks, "loss_scale=128")
    assert_same_arrays(arrays("plain/model.npz"), arrays("scaled/model.npz"))


def test_an_overflowing_static_scale_skips_updates_and_then_stops(caplog):
    classifier()
    with pytest.raises(RunError, match="loss_scale=dynamic"):
        train("run", "precision=mixed16", "loss_scale=1e9", "stop=[40,iteration]")
    assert "this update is skipped" in caplog.text
    assert_same_arrays(weights("run", 1), weights("run", 29))


def test_a_dynamic_scale_halves_until_it_fits(monkeypatch):
    monkeypatch.setattr(loss_scaling, "FIRST_SCALE", 2.0**20)
    classifier()
    train("run", "precision=mixed16")
    scales = logged("run", "loss_scale")
    assert scales[:3] == [2**20, 2**19, 2**18] and scales[-1] == scales[-2]


def test_a_dynamic_scale_doubles_after_its_interval():
    classifier()
    train("run", "loss_scale={type: dynamic, interval: 3}")
    assert logged("run", "loss_scale") == [2**14] * 3 + [2**15] * 3 + [2**16] * 2


OWN_UPDATER = "updater={type: mine.py:PlainUpdater, iterator: $iterator, optimizer: $optimizer}"


def test_an_updater_written_for_stock_chainer_resumes_exactly():
    classifier()
    train("ours", "model.dropout=0.3")
    train("whole", "model.dropout=0.3", OWN_UPDATER)
    assert_same_arrays(arrays("ours/model.npz"), arrays("whole/model.npz"))
    train("resumed", "model.dropout=0.3", OWN_UPDATER, resume="whole/snapshot_iter_3")
    assert_same_run("whole", "resumed")


@needs_mpi
def test_an_updater_written_for_stock_chainer_trains_on_two_ranks():
    classifier()
    clipping = "hooks=[{type: GradientClipping, threshold: 0.2}]"
    train("one", clipping)
    run_tool("train", "exp.yaml", "out=two", OWN_UPDATER, clipping, ranks=2)
    assert_same_arrays(arrays("one/model.npz"), arrays("two/model.npz"), 1e-5)
    assert logged("two", "main/loss") == pytest.approx(logged("one", "main/loss"), 1e-5)


def test_a_converter_of_the_users(cli):
    classifier()
    updater = "updater={type: StandardUpdater, converter: mine.py:doubled}"
    train("run", updater, "extensions.validation={type: Evaluator}")
    assert arrays("run/model.npz")["hidden/W"].shape == (8, 8)
    loss = json.loads(cli("eval", "run", "--json").out)["loss"]
    assert loss == pytest.approx(logged("run", "validation/main/loss")[-1])
    train("again", config="run/config.yaml")
    assert_same_run("run", "again")


def test_looking_ahead_changes_no_batch():
    classifier()
    loader = build("out=run").updater.get_iterator("main")
    loader.next()
    loader.look_ahead(list)
    assert loader.iteration == 1
    for iteration in (1, 2):
        assert str(loader.next()) == str(loader.batch_after(iteration))


def changes(run, name):
    """Whether each of the updates 2 to 8 moved the layer."""
    values = [weights(run, t)[f"{MODEL}predictor/{name}/W"] for t in range(1, 9)]
    return "".join("x" if (a != b).any() else "." for a, b in zip(values, values[1:]))  # noqa: RUF007


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("until: [3, iteration]", "..xxxxx"),
        ("until: [0.5, epoch]", "..xxxxx"),
        ("after: [-2, iteration]", "xxxxx.."),
        ("after: [0.25, run], until: [0.5, run]", "x..xxxx"),
        ("cycle: [4, iteration], until: [2, iteration]", ".xx..xx"),
        ("cycle: [0.5, epoch], after: [2, iteration]", "x.xx.xx"),
    ],
)
def test_freezing_for_a_while(when, expected):
    classifier()
    train("run", f"parameters.body={{match: /hidden, freeze: true, {when}}}")
    assert (changes("run", "hidden"), changes("run", "out")) == (expected, "x" * 7)


def test_batch_norm_learns_again_once_it_is_thawed():
    train(
        "run",
        "stop=[3,iteration]",
        "parameters.a={match: '*/bn', freeze: true, until: [2, iteration]}",
    )
    means = [weights("run", t)[f"{MODEL}model/extractor/base/0/0/bn/avg_mean"] for t in (2, 3)]
    assert not means[0].any() and means[1].any()


def test_a_rule_switches_adamw_decay_off():
    classifier()
    optimizer = "optimizer={type: AdamW, lr: 0, weight_decay_rate: 0.5}"
    train("run", optimizer, "parameters.keep={match: /out, settings: {weight_decay_rate: 0}}")
    assert (changes("run", "hidden"), changes("run", "out")) == ("x" * 7, "." * 7)
