"""DOTA's text files and VOC's `SegmentationObject`."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from chainer_det import load_config
from chainer_det.data import DOTA, VOC, LabelMe
from chainer_det.errors import UserError
from chainer_det.inference.result import ObjectMasks
from tests.support import blank_image, write

DIAMOND = [[30, 10], [50, 30], [30, 50], [10, 30]]
ROW = "30 10 50.0 30 30 50 10 30"


def test_dota_is_found_and_read():
    for split, heading in (("train", "imagesource:GoogleEarth\r\ngsd:null\r\n"), ("val", "")):
        blank_image(f"dota/{split}/images/P{split}.1.png")
        rows = f"{ROW} ship 0\r\n{ROW} small vehicle 1\n\n{ROW}\tplane"
        write(f"dota/{split}/labelTxt/P{split}.1.txt", heading + rows)
    found = load_config("finetune", ["data=dota"])["data"]
    for split, folder in (("train", "dota/train"), ("valid", "dota/val")):
        assert found[split]["type"] == "DOTA"
        for places in ([folder], [found[split]["root"], found[split]["images"]]):
            dataset = DOTA(*places, fields=["corners"])
            record = dataset.record(0)
            assert [dataset.label_names[i] for i in record.label] == [
                "ship",
                "small vehicle",
                "plane",
            ]
            assert record.difficult.tolist() == [False, True, False] and not dataset.verify()[1:]
            assert record.fields["corners"].tolist() == [DIAMOND] * 3
            assert record.bbox[0].tolist() == [10, 10, 50, 50]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROW, "expected 8 coordinates and a class"),
        (f"{ROW} ship 0.93", "difficulty is 0, 1 or 2"),
        ("30 10 x 30 30 50 10 30 ship 0", "a corner must be a number"),
        ("3 .3 .1 .5 .3 .3 .5 .1 .3", "is the format YOLO"),
    ],
)
def test_a_faulty_dota_row_is_named(row, cause):
    blank_image("images/a.png")
    write("labelTxt/a.txt", f"gsd:1\n{row}")
    with pytest.raises(UserError, match=f"a.txt:2: .*{cause}"):
        DOTA(".")


def test_x_anylabelings_rotation_keeps_its_corners():
    blank_image("a.png")
    shape = {"label": "car", "points": DIAMOND, "shape_type": "rotation", "direction": 0.785}
    write("a.json", json.dumps({"shapes": [shape], "imagePath": "a.png"}))
    assert LabelMe(".", fields=["corners"]).record(0).fields["corners"].tolist() == [DIAMOND]


@pytest.mark.parametrize("mode", ["P", "RGB"])
def test_each_voc_box_gets_its_own_mask_in_any_order(mode):
    boxes = [(11, 11, 40, 30), (61, 5, 70, 9), (21, 41, 90, 70)]
    tags = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = (f"<object><name>a</name><bndbox>{tags.format(*b)}</bndbox></object>" for b in boxes)
    text = f"<annotation>{''.join(objects)}</annotation>"
    for name in ("a", "without"):
        blank_image(f"JPEGImages/{name}.jpg")
        write(f"Annotations/{name}.xml", text)
    values = np.zeros((80, 100), np.uint8)
    values[9:31, 9:41], values[10:30, 10:40], values[40:70, 20:90] = 255, 2, 1
    values[50:60, 30:40], values[75:, :5] = 0, 3
    picture = Image.fromarray(values)
    picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 0, 0, 128, *[9] * 753, 224, 224, 192])
    Path("SegmentationObject").mkdir()
    picture.convert(mode).save("SegmentationObject/a.png")

    assert VOC(".").available_fields == {"outlines"}
    dataset = VOC(".", fields=["outlines", "corners"])
    fields = dataset.record(0).fields
    masks = np.asarray(ObjectMasks(fields["outlines"], (80, 100)))
    assert (masks == [values == 2, values == 9, values == 1]).all()
    assert fields["corners"].is_known.tolist() == [True, False, True]
    assert [p.count for p in dataset.verify() if "no box fits" in p.kind] == [1]
    assert dataset.record(1).fields["outlines"].tolist() == [None] * 3
