import math

import chainer
import numpy as np
import pytest
from sklearn import metrics

from chainer_det.errors import UserError
from chainer_det.training.evaluators.scores import ScoreEvaluator
from chainer_det.training.timing.triggers import BestValue

RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.normal(size=(21, 4)).astype("f"), RNG.integers(4, size=21).astype("i")


def score(outputs, targets, *names, **options):
    """Of a model that returns its input."""
    model = chainer.Sequential(chainer.functions.identity)
    chain = chainer.links.Classifier(model, lambda y, t: chainer.functions.sum(y))
    chain.compute_accuracy = False
    dataset = chainer.datasets.TupleDataset(outputs, targets)
    found = ScoreEvaluator(dataset, chain, model, names, **options).evaluate()
    return [found[name] for name in names]


@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_one_class_each(average):
    probability = np.exp(LOGITS.astype("d")) / np.exp(LOGITS.astype("d")).sum(1, keepdims=True)
    expected = [
        (LOGITS.argmax(1) == LABELS).mean(),
        (np.argsort(LOGITS)[:, -2:] == LABELS[:, None]).any(1).mean(),
        metrics.f1_score(LABELS, LOGITS.argmax(1), average=average),
        metrics.roc_auc_score(LABELS, probability, multi_class="ovr", average=average),
        metrics.average_precision_score(LABELS, probability, average=average),
    ]
    names = ("accuracy", "top_k", "f1", "roc_auc", "pr_auc")
    assert score(LOGITS, LABELS, *names, k=2, average=average) == pytest.approx(expected)
    soft = np.eye(4, dtype="f")[LABELS] * 0.6 + 0.1
    assert score(LOGITS, soft, *names, k=2, average=average) == pytest.approx(expected)


def test_a_single_logit_an_absent_class_and_ignored_labels():
    yes = LABELS % 2
    expected = [metrics.f1_score(yes, LOGITS[:, 0] > 0), metrics.roc_auc_score(yes, LOGITS[:, 0])]
    assert score(LOGITS[:, :1], yes, "f1", "roc_auc") == pytest.approx(expected)
    sure = np.eye(4, dtype="f")[yes]
    assert score(sure, yes, "f1", "roc_auc", "pr_auc", "top_k") == [1, 1, 1, 1]
    assert score(sure, np.where(LABELS == 3, -1, yes), "accuracy") == [1]
    assert math.isnan(score(sure, yes * 0, "roc_auc")[0])
    assert math.isnan(score(sure * np.nan, yes, "accuracy")[0])


def test_errors_of_a_regressor_should_fall():
    outputs, targets = LOGITS[:, :1], LOGITS[:, 1]
    error = np.abs(outputs[:, 0] - targets)
    expected = [error.mean(), np.sqrt((error**2).mean()), (error / np.abs(targets)).mean()]
    assert score(outputs, targets, "mae", "rmse", "mape") == pytest.approx(expected, 1e-5)
    rises = [BestValue(f"validation/main/{name}").rises for name in ("mae", "rmse", "mape", "map")]
    assert rises == [False, False, False, True]


def test_a_loss_should_fall_whatever_its_prefix_and_a_class_is_no_loss():
    falling = ("main/mae", "validation/main/arcface_loss", "main/loss/loc", "loss")
    rising = ("validation/main/ap/error sign", "validation/main/iou/gloss", "main/accuracy")
    assert [BestValue(key).rises for key in falling + rising] == [False] * 4 + [True] * 3


@pytest.mark.parametrize(("targets", "name"), [(LABELS + 1, "f1"), (LOGITS, "f1"), (LABELS, "mae")])
def test_targets_that_do_not_suit_a_score_are_refused(targets, name):
    with pytest.raises(UserError, match="cannot score"):
        score(LOGITS, targets, name)
