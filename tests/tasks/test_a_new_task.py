"""A task that the package has never heard of gets all that boxes have, with no edit to it."""

import json
from pathlib import Path

import numpy as np
import pytest

from chainer_det import load_detector
from tests.support import blank_image, logged, table_after, train, write

WIDTHS = """\
import numpy as np
from PIL import Image

from chainer_det.models.anchor_free.network import AnchorFree
from chainer_det.models.backbones.tiny import Tiny
from chainer_det.structures.samples import Prediction
from chainer_det.tasks.base import Output, Results, Task
from chainer_det.tasks.boxes import BOXES


class MeanWidth(Results):
    def __init__(self, measured):
        self.widths = np.concatenate(measured)

    def scores(self):
        return {"width_score": float(self.widths.mean())}


class Widths(Task):
    name, member, titles = "widths", "instances", {"width_score": "mean width"}
    onnx_outputs = {"widths": Output(np.float32, ("detections",))}

    def labelled(self, dataset, label_names=()):
        return dataset

    def describe(self, dataset):
        return {"widths": len(dataset)}

    def explain(self, counts, split):
        return [f"{counts['widths']} have widths"]

    def measure(self, dataset, i, found):
        return found.instances.fields["width"]

    def results(self, dataset, measured):
        return MeanWidth(measured)

    def table(self, scores):
        return [["of", "width"], ["all", scores["width_score"]]]

    def draw(self, pixels, shown, label_names, enlarge):
        return Image.fromarray(np.full_like(pixels, 7))

    def arrays(self, found):
        return {"widths": found.instances.fields["width"]}

    def columns(self, found):
        return {"half_width": (found.instances.fields["width"] / 2).tolist()}

    def exported(self, found, outputs, n_classes):
        return found

    def agreement(self, ours, theirs):
        return 1


class Model(AnchorFree):
    tasks = (BOXES, Widths())
    lowest_score = 1e-4

    def __init__(self):
        super().__init__(5, Tiny(4), insize=64, channels=8, depth=1, max_detections=5)

    def detect(self, images):
        found = [own.instances for own in super().detect(images)]
        return [Prediction(own.replace(width=own.bbox[:, 3] - own.bbox[:, 1])) for own in found]
"""


def test_it_is_checked_validated_scored_drawn_and_written(cli):
    write("mine.py", WIDTHS)
    model = "model={type: mine.py:Model}"
    train("run", model, "stop=[1,iteration]")
    assert "10 have widths" in cli("check", "exp.yaml", model).out

    (score,) = logged("run", "validation/main/width_score")
    assert score > 1 and logged("run", "validation/main/map")
    assert json.loads(cli("eval", "run", "--json").out)["width_score"] == pytest.approx(score)
    assert table_after("Widths", "run/report.html")[1] == ["all", f"{score:.3f}"]
    assert 'alt="mean width"' in Path("run/report.html").read_text()

    cli("predict", "run", blank_image("in/a.png"), "--out", "out", "--threshold", 0)
    rows = json.loads(Path("out/detections.json").read_text())
    assert rows and all(2 * r["half_width"] == pytest.approx(r["bbox"][2], abs=0.01) for r in rows)
    detector = load_detector("run")
    result = detector.detect("in/a.png", threshold=0)
    np.testing.assert_allclose(result.widths, result.xyxy[:, 2] - result.xyxy[:, 0], atol=0.01)
    assert (np.asarray(detector.detect("in/a.png", threshold=1).draw()) == 7).all()
