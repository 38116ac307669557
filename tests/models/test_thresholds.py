"""A threshold only chooses among a model's boxes. It never moves one."""

import chainer
import numpy as np
import onnxruntime
import pytest

from chainer_det.data import Shapes
from chainer_det.data.images import to_chw
from chainer_det.data.tiles import Tiles
from chainer_det.inference.export import build_onnx
from chainer_det.models.decoding import select_detections
from chainer_det.models.detector_model import predictor_of
from chainer_det.models.tiled import in_tiles
from chainer_det.structures.samples import Prediction
from tests.support import MODELS, build, experiment

IMAGE = Shapes("test", 1, 112).pixels(0)


def rows(found):
    table = np.column_stack([found.bbox, found.label, found.score])
    return table[np.lexsort(table.T)]


def model_of(family):
    """Untrained, with its weights shaken so that the scores spread around `lowest_score`."""
    experiment(family)
    voting = [] if family == "faster_rcnn" else ["model.vote_thresh=0.5"]
    trainer = build("out=run", *voting)
    model, rng = trainer.updater.get_optimizer("main").target.model, np.random.default_rng(0)
    for path, param in sorted(model.namedparams()):
        if model.weight_layout.class_rows_of(path[1:]) and path.endswith("/b"):
            param.array += rng.normal(0, 0.5, param.shape).astype("f")
    return model


@pytest.mark.parametrize("family", MODELS)
def test_no_family_moves_a_box_with_or_without_tiles_or_in_the_export(family):
    model = model_of(family)
    assert model.score_thresh == model.lowest_score  # What `eval` runs at.
    for tiles in (None, Tiles(64, 8)):
        predictor, model.score_thresh = in_tiles(model, tiles), 0
        everything = predictor.detect([IMAGE])[0].instances
        thresholds = np.quantile(everything.score, [0.5, 0.9]).tolist()
        for threshold in (model.lowest_score, *thresholds):
            model.score_thresh = threshold
            found = predictor.detect([IMAGE])[0].instances
            wanted = everything[everything.score >= model.score_thresh]
            assert len(wanted) > 3
            np.testing.assert_array_equal(rows(found), rows(wanted))

    model.score_thresh = 0
    everything = model.detect([IMAGE])[0].instances
    model.score_thresh = float(np.quantile(everything.score, 0.9))
    session = onnxruntime.InferenceSession(build_onnx(model, None).SerializeToString())
    exported = rows(Prediction.of(*session.run(None, {"image": to_chw(IMAGE).copy()})).instances)
    gaps = np.abs(exported[:, None] - rows(everything)).max(axis=2).min(axis=1)
    assert len(gaps) > 3 and (gaps < 0.01).mean() >= 0.9  # Near ties may fall either way.


@pytest.mark.parametrize("threshold", [0, 0.1, 0.5])
def test_the_voters_are_those_that_reach_the_lowest_score(threshold):
    bbox = np.float32([[0, 0, 10, 10], [0, 0, 10, 14], [0, 0, 10, 8]])
    scores = np.float32([[0.6], [0.2], [0.05]])
    found = select_detections(bbox, scores, threshold, 0.5, vote_thresh=0.5, lowest_voter=0.1)
    np.testing.assert_allclose(found.bbox, [[0, 0, 10, 11]])


class Halves(chainer.Link):
    """A user's model. It sees a bar only in tiles, and is less sure of it in the second."""

    score_thresh = lowest_score = 0.1

    def predict(self, imgs):
        found = []
        for img in imgs:
            columns, score = np.flatnonzero(img[0, 0]), img[1, 0, 0] / 100
            n = int(img.shape[2] <= 64 and score >= self.score_thresh)
            found.append(([[0, columns[0], 20, columns[-1] + 1]] * n, [0] * n, [score] * n))
        return zip(*found)


@pytest.mark.parametrize("threshold", [0.1, 0.7])
def test_an_object_keeps_its_piece_that_is_below_the_threshold(threshold):
    image, model = np.zeros((40, 112, 3), np.uint8), Halves()
    image[:, 10:100, 0], image[:, :48, 1], image[:, 48:, 1] = 255, 90, 60
    model.score_thresh = threshold
    found = in_tiles(predictor_of(model), Tiles(64, 16)).detect([image])[0].instances
    assert found.bbox.tolist() == [[0, 10, 20, 100]] and model.score_thresh == threshold
