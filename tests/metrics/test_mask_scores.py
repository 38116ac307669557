from types import SimpleNamespace

import numpy as np
import pytest
from chainer.iterators import SerialIterator
from chainercv.evaluations import eval_semantic_segmentation
from chainercv.extensions import SemanticSegmentationEvaluator as StockEvaluator

from chainer_det import load_detector
from chainer_det.data import Shapes
from chainer_det.structures.samples import Prediction
from chainer_det.tasks.class_masks import CLASS_MASKS
from tests.support import read_log, train, write

SEGNET = """\
stop: [2, iteration]
device: cpu
model: {type: chainercv.links.SegNetBasic, n_class: 6}
train_chain: {type: chainercv.links.PixelwiseSoftmaxClassifier, predictor: $model}
data:
  train: {type: mine.py:pairs}
  valid: {type: mine.py:pairs}
  classes: [ground, circle, square, triangle, star, cross]
  augment: [{type: RandomFlip}]
  batch_size: 1
  workers: 0
optimizer: {type: MomentumSGD, lr: 0.1}
extensions:
  validation: {type: SemanticSegmentationEvaluator, trigger: [2, iteration]}
"""
PAIRS = """\
from chainer_det.data import Shapes

def pairs():
    return [(img, mask) for img, _, _, mask in Shapes(length=3, size=32, masks=True)[:]]
"""


@pytest.mark.filterwarnings("ignore:invalid value")
def test_merged_counts_give_chainercvs_scores():
    rng = np.random.default_rng(0)
    # The class 3 is only predicted, and 4 never occurs.
    truths = [rng.integers(-1, 3, (5 + i, 7), np.int16) for i in range(4)] + [None]
    guesses = [rng.integers(0, 4, (5 + i, 7)) for i in range(5)]
    dataset = SimpleNamespace(mask=truths.__getitem__, mask_names="abcde")
    found = [Prediction(class_mask=guess) for guess in guesses]
    measured = [CLASS_MASKS.measure(dataset, i, own) for i, own in enumerate(found)]
    ours = CLASS_MASKS.results(dataset, measured).logged()
    expected = {}
    for key, value in eval_semantic_segmentation(guesses[:4], truths[:4]).items():
        expected |= (
            {f"{key}/{c}": v for c, v in zip("abcd", value)} if np.ndim(value) else {key: value}
        )
    assert ours == pytest.approx({key: v for key, v in expected.items() if not np.isnan(v)})


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_users_segmenter_gets_the_report_of_chainercvs_evaluator():
    write("mine.py", PAIRS)
    train("run", config=write("exp.yaml", SEGNET))
    detector = load_detector("run", "best")
    pairs = [(img, mask) for img, _, _, mask in Shapes(length=3, size=32, masks=True)[:]]
    stock = StockEvaluator(
        SerialIterator(pairs, 3, False, False), detector.model, detector.label_names
    )
    with detector.computing():
        theirs = {f"validation/{k}": v for k, v in stock().items() if not np.isnan(v)}
    ours = {k: v for k, v in read_log("run")[-1].items() if k.startswith("validation")}
    assert "validation/main/iou/ground" in ours and ours == pytest.approx(theirs)
