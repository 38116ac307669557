import re

import numpy as np
import pytest

from chainer_det import load_config
from chainer_det.builder.auto import measure_boxes
from chainer_det.builder.resolving import resolve
from chainer_det.data import Shapes
from chainer_det.models.auto import detection_limit
from chainer_det.runtime.world import Alone
from chainer_det.structures.samples import Record
from tests.support import blank_image, logged, train, write


def dataset(name, box_side):
    blank_image("a.png", 800, 600)
    write(f"{name}.csv", f"a.png,50,50,{50 + box_side},{50 + box_side},thing\n")
    return f"data.train={{type: CSV, annotations: {name}.csv}}"


SMALL = ["model.pretrained=null", "model.backbone={type: Tiny, width: 2}", "data.batch_size=1"]
SMALL += ["data.workers=0", "extensions=null", "stop=[1,iteration]"]


@pytest.mark.parametrize(
    ("config", "for_large", "for_small"),
    [
        ("ssd_resnet18", {"insize": 384, "anchor_size": 32}, {"insize": 512, "anchor_size": 7}),
        ("faster_rcnn_resnet18", {"min_size": 320, "min_stride": 8}, {"min_size": 448, "min_stride": 4}),
    ],
)  # fmt: skip
def test_auto_follows_the_boxes_and_stays_with_the_run(config, for_large, for_small):
    write("exp.yaml", f"extends: {config}")
    large, small = dataset("large", 300), dataset("small", 10)
    train("large", large, *SMALL)
    train("small", small, *SMALL)
    assert load_config("small/config.yaml")["model"].items() >= for_small.items()
    train("large", small, *SMALL, "stop=[2,iteration]", resume="latest")
    train("tuned", small, *SMALL, "weights=large")
    assert logged("large", "iteration") == [1, 2]
    first, resumed, tuned = (
        load_config(f"{run}/config.yaml")["model"] for run in ("small", "large", "tuned")
    )
    assert resumed.items() >= for_large.items()
    assert (first["min_stride"], tuned["min_stride"]) == (4, 8)
    assert tuned.items() >= (for_small | {"min_stride": 8, "anchor_size": 12}).items()


@pytest.mark.parametrize(
    ("config", "before", "key", "n_values"),
    [
        ("finetune", "model.depth=2", None, None),
        ("faster_rcnn_resnet18", "model.hidden=8", None, None),
        ("ssd_resnet18", "model.aspect_ratios=[2,3]", "aspect_ratios", 2),
        ("yolov3_resnet18", "model.anchors=[[9,9],[20,20],[40,40]]", "anchors", 3),
    ],
)
def test_with_weights_auto_fits_the_new_data_and_every_array_loads(
    config, before, key, n_values, caplog
):
    write("exp.yaml", f"extends: {config}")
    shaping = [] if key else [before]
    train("old", dataset("large", 300), *SMALL, before)
    with caplog.at_level("INFO", "chainer_det"):
        train("new", dataset("small", 14), *SMALL, *shaping, "weights=old")
    train("fresh", dataset("small", 14), *SMALL, *shaping)
    old, new, fresh = (
        load_config(f"{run}/config.yaml")["model"] for run in ("old", "new", "fresh")
    )
    size = "insize" if "insize" in old else "min_size"
    assert new[size] == fresh[size] != old[size]
    assert key is None or (len(new[key]) == n_values and new[key] != old[key])
    assert "arrays loaded" in caplog.text and not re.search("skipped|not in the file", caplog.text)


def test_the_limit_of_detections_holds_for_the_most_crowded_of_many_images():
    class Crowd(Shapes):
        def record(self, i):
            n = 400 if i == 1 else 1
            return Record.of_plain_boxes(
                i, (64, 64), np.tile(np.float32([0, 0, 9, 9]), (n, 1)), np.zeros(n, int)
            )

    assert detection_limit(measure_boxes(Crowd(length=5000))) == 800


@pytest.mark.parametrize(("n_small", "is_fitted"), [(12, True), (2, False)])
def test_a_small_class_decides_the_sizes_unless_it_has_too_few_examples(n_small, is_fitted):
    blank_image("a.png", 1920, 1080)
    rows = [f"a.png,{n},0,{n + 200},200,car\n" for n in range(400)]
    rows += [f"a.png,{n},0,{n + 12},12,ball\n" for n in range(n_small)]
    write("a.csv", "".join(rows))
    config = resolve(load_config("finetune", ["data.train=a.csv"]), Alone()).config
    assert (config["tiles"] is not None) == is_fitted
