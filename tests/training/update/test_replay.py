"""A replayed step gives the bits of one that Chainer runs, whatever has changed in between."""

import logging

import chainer
import chainer.functions as F
import chainer.link_hooks
import numpy as np
import pytest

from chainer_det.kernels.plug import use_kernels
from chainer_det.models.layers.batch_norm import fix_statistics_of_frozen, set_trainable
from chainer_det.training.update.updater import compute_loss
from tests import support
from tests.support import MODELS, build

RESNET = "{type: ResNet18, frozen_bn: true, frozen_stages: 2}"
QUIET = ["extensions=null", "data.valid=null", "data.batch_size=2", "stop=[99,iteration]"]
# The images stay the same size, so that the families whose input follows theirs are replayed too.
SAME_SIZE = "data.augment=[{type: RandomDistort}, {type: RandomFlip}]"
ADAM = ["optimizer={type: Adam, lr: 1e-3}", "hooks=[{type: GradientClipping, threshold: 1}]"]


class Twins:
    """Two trainings of one config, of which only the first replays."""

    def __init__(self, family, *settings, device=None, n_threads=1):
        support.experiment(family)
        self.n_threads = n_threads
        place = "cpu" if device is None or device.xp is np else 0
        settings = (*QUIET, SAME_SIZE, "updater.type=StandardUpdater", f"device={place}", *settings)
        self.trainers = [
            build(*settings, f"out={replay}", f"updater.replay={replay}")
            for replay in ("true", "false")
        ]
        self.chains = [trainer.updater.get_optimizer("main").target for trainer in self.trainers]

    def step(self, n_steps=1):
        """Returns how many calls were replayed in the last one."""
        replayer = self.trainers[0].updater.replayer
        for _ in range(n_steps):
            before, reports = replayer.n_replays, [{}, {}]
            for trainer, report in zip(self.trainers, reports):
                with use_kernels("fast", self.n_threads), trainer.reporter.scope(report):
                    trainer.updater.update()
            assert reports[0] == reports[1] and np.isfinite(reports[0]["main/loss"])
        support.assert_same_arrays(*map(state_of, self.chains))
        assert not self.trainers[1].updater.replayer.n_replays
        return replayer.n_replays - before

    def change(self, edit):
        for trainer, chain in zip(self.trainers, self.chains):
            edit(trainer, chain)


def state_of(chain):
    serializer = chainer.serializers.DictionarySerializer()
    serializer.save(chain)
    return serializer.target


def learning(chain):
    return [param for _, param in sorted(chain.namedparams()) if param.requires_grad]


def freeze_half(trainer, chain):
    params = learning(chain)
    for param in params[: len(params) // 2]:
        set_trainable(param, False)
        param.update_rule.enabled = False
    fix_statistics_of_frozen(chain)


def halve_rate(trainer, chain):
    trainer.updater.get_optimizer("main").alpha /= 2


def validate(trainer, chain):
    with use_kernels(), trainer.updater.average.applied():
        chain.model.detect([np.zeros((64, 64, 3), np.uint8)])


def scale_weights(trainer, chain):
    for param in chain.params():
        param.array *= 0.99


def replace_arrays(trainer, chain):
    for param in chain.params():
        param.array = param.array * 0.99


@pytest.mark.parametrize("family", MODELS)
def test_every_family_follows_changes(family, device):
    twins = Twins(family, *ADAM, "updater.moving_average=0.9", device=device)
    assert twins.step(4)
    for edit in (halve_rate, validate, scale_weights):
        twins.change(edit)
        assert twins.step() >= 1
    for edit in (freeze_half, replace_arrays):
        twins.change(edit)
        assert twins.step() == 0
        assert twins.step(3) >= 1


@pytest.mark.parametrize("family", MODELS)
def test_gradients_that_are_computed_aside_on_other_threads_are_the_same(family):
    twins = Twins(family, n_threads=3)
    assert twins.step(6)
    recordings = twins.trainers[0].updater.replayer._recordings.values()
    assert any(call.aside for own in recordings for call in own.backward.calls)


@pytest.mark.parametrize("family", MODELS)
def test_a_replay_gives_the_gradients_of_stock_chainer(family):
    twins = Twins(family)
    assert twins.step(3)
    (ours, stock), (chain, reference) = twins.trainers, twins.chains
    with use_kernels(), ours.reporter.scope({}):
        ours.updater.update()
    with use_kernels("stock"), stock.reporter.scope({}):
        updater = stock.updater
        batch = updater.get_iterator("main").next()
        reference.cleargrads()
        updater._step.begin()
        compute_loss(reference, updater.converter, batch, updater.device).backward()
    expected = [0 * p.array if p.grad is None else p.grad for p in learning(reference)]
    largest = max(np.abs(grad).max() for grad in expected)
    for param, grad in zip(learning(chain), expected, strict=True):
        np.testing.assert_allclose(param.grad, grad, atol=1e-3 * largest)


@pytest.mark.parametrize(
    "settings, n_calls",
    [
        (["updater.accumulate=2", "data.batch_size=4"], 6),
        (["updater.precision=mixed16"], 3),
        (["updater.precision=mixed16", "updater.loss_scale=adaptive"], 0),
        ([f"model.backbone={RESNET}"], 3),
        (["model.backbone={type: DINOv2, width: 64, depth: 1}"], 3),
    ],
    ids=["accumulate", "mixed16", "adaptive", "resnet", "dinov2"],
)
def test_with_other_settings(settings, n_calls, device):
    assert Twins("anchor_free", *settings, device=device).step(4) == n_calls


@pytest.mark.parametrize("task", support.SHAPE_TASKS)
def test_with_a_head_for_shapes(task, device):
    assert Twins(task, device=device).step(4) == 3


def test_weights_of_tasks_that_change_do_not_void_the_recording():
    chain = "train_chain={type: MultiTaskTrainChain, weighting: dynamic, period: 1}"
    assert Twins("multitask", chain, "updater.accumulate=2").step(3) >= 2


def test_a_classifier():
    model = (
        "model={type: Classifier, backbone: {type: Tiny, width: 4}, insize: 32, multi_label: true}"
    )
    assert Twins("ssd", model).step(4) == 1


def test_a_changed_attribute_is_followed():
    twins = Twins("anchor_free")
    assert twins.step(3) == 3
    edits = [
        lambda _, chain: setattr(chain, "choice_weight", 0),
        lambda _, chain: setattr(chain.model.pyramid.inner[0].bn, "decay", 0.5),
        lambda _, chain: setattr(chain.model.pyramid.inner[0].bn, "avg_var", np.ones_like(
            chain.model.pyramid.inner[0].bn.avg_var
        )),
        lambda _, chain: chain.model.backbone[0].append(F.tanh),
    ]  # fmt: skip
    for edit in edits:
        twins.change(edit)
        assert twins.step() == 0
        assert twins.step(2) == 3


def test_each_size_has_its_own_recording():
    twins = Twins("yolo", "train_chain={type: YOLOv3TrainChain, sizes: [32, 64]}")
    sizes = set()
    for _ in range(4):
        assert twins.step(10) == 1
        sizes |= {key[2][0][1] for key in twins.trainers[0].updater.replayer._recordings}
    assert len(sizes) == 2


@pytest.mark.parametrize("hook", [chainer.function_hooks.TimerHook, chainer.link_hooks.TimerHook])
def test_hooks_see_every_step(hook):
    twins = Twins("anchor_free")
    twins.step(3)
    with hook() as timer:
        assert twins.step() == 0
    assert any("Convolution2D" in call[0] for call in timer.call_history)
    assert twins.step() == 3


def test_a_hook_on_one_link_sees_every_step():
    twins = Twins("anchor_free")
    twins.step(3)
    timer = chainer.link_hooks.TimerHook()
    twins.chains[0].model.head.boxes.add_hook(timer)
    twins.chains[1].model.head.boxes.add_hook(chainer.link_hooks.TimerHook())
    assert twins.step(4) == 0 and len(timer.call_history) == 4 * len(twins.chains[0].model.strides)


def test_a_users_function_runs_every_step():
    twins, calls = Twins("anchor_free"), []
    twins.step(3)
    twins.change(lambda _, chain: chain.model.backbone[0].append(lambda h: calls.append(1) or h))
    assert twins.step(4) == 0 and len(calls) == 8


@pytest.mark.parametrize(
    "outputs, reason",
    [
        (lambda y: F.dropout(y), None),
        (lambda y: F.maximum(y, -y), None),
        (lambda y: y - y.array.mean(axis=1, keepdims=True), "no function computed"),
        (lambda y: chainer.Variable(y.array * 2) + y, "no function computed"),
        (lambda y: y[:, np.argsort(y.array[0, :, 0])], "no function computed"),
        (lambda y: F.forget(lambda h: 2 * h, y), "Forget holds a function"),
        (lambda y: chainer.report({"mean": F.mean(y)}) or y, "it reports values"),
    ],
)
def test_what_the_recorder_cannot_see_is_not_replayed(outputs, reason, monkeypatch, caplog):
    """As if the package itself had such code, which the check of its origin would let through."""
    twins = Twins("anchor_free")
    kind = type(twins.chains[0].model)
    forward = kind.forward

    def changed(model, x):
        found = forward(model, x)
        return found._replace(logits=outputs(found.logits))

    monkeypatch.setattr(kind, "forward", changed)
    monkeypatch.setattr(logging.getLogger("chainer_det"), "propagate", True)
    with caplog.at_level(logging.DEBUG, "chainer_det"):
        assert twins.step(4) == (2 if reason else 3)
    assert reason in caplog.text if reason else "not replayed" not in caplog.text
