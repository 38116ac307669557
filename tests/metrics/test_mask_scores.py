import pickle

import numpy as np
import pytest
from chainer.iterators import SerialIterator
from chainercv.evaluations import eval_semantic_segmentation
from chainercv.extensions import SemanticSegmentationEvaluator as StockEvaluator

from chainer_det import load_detector
from chainer_det.data import Shapes
from chainer_det.metrics.evaluation import ImageResult
from chainer_det.metrics.segmentation import MaskEvaluation
from chainer_det.structures.samples import Prediction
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
    ranks = [MaskEvaluation(5, lambda i: truths[i]) for _ in range(2)]
    for i, guess in enumerate(guesses):
        ranks[i % 2].add([ImageResult(i, None, Prediction(class_mask=guess))])
    ranks[0].merge(pickle.loads(pickle.dumps(ranks[1])))
    ours = ranks[0].result()
    for key, value in eval_semantic_segmentation(guesses[:4], truths[:4]).items():
        padded = [*value, np.nan] if np.ndim(value) else value
        np.testing.assert_allclose(getattr(ours, key), padded, err_msg=key)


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
