"""The overrides that an error advises are typed back, and must then give the true boxes."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from chainer_det import load_config
from chainer_det.builder.datasets import build_data
from chainer_det.errors import UserError
from chainer_det.runtime.world import Alone
from tests.support import write

BOX = [30, 40, 46, 60]  # y_min, x_min, y_max, x_max, in an image of 64 by 48.
NAMES = [f"{i}.png" for i in range(12)]


def table(header, row, encoding="utf-8", file="x/a.csv", names=NAMES):
    text = "".join([f"{header}\n", *(f"{name},{row}\n" for name in names)])
    Path(file).write_text(text, encoding)


def coco(**entry):
    content = {
        "images": [{"id": i, "file_name": name} for i, name in enumerate(NAMES)],
        "categories": [{"id": 1, "name": "café"}],
        "annotations": [{"image_id": i, "category_id": 1, **entry} for i in range(len(NAMES))],
    }
    write("x/a.json", json.dumps(content))


def yolo(text, names="café"):
    write("x/classes.txt", names)
    for name in NAMES:
        write(f"x/{name[:-4]}.txt", text)


def advised(*overrides):
    """Builds the data, and types the first advice of each error until there is none."""
    typed = []
    for _ in range(3):
        try:
            return build_data(load_config("finetune", [*overrides, *typed]), Alone()), typed
        except UserError as error:
            assert "SPLIT" not in str(error)
            override = r"(?:'data\.[^'=]+=[^']+'|data\.[\w.]+=\w+)"
            typed += shlex.split(re.search(f"{override}( {override})*", str(error))[0])
    pytest.fail(f"{typed} did not help")


@pytest.fixture(autouse=True)
def photos():
    Path("x").mkdir()
    for i, name in enumerate(NAMES):
        pixels = np.random.default_rng(i).integers(256, size=(48, 64), dtype=np.uint8)
        Image.fromarray(pixels).save(f"x/{name}")


CORNERS = "image,label,xmin,ymin,xmax,ymax"
SHARES = f"{50 / 64} {38 / 48} {20 / 64} {16 / 48}"
MISTAKES = {
    "sizes for corners": lambda: table(CORNERS, "café,40,30,20,16"),
    "swapped corners": lambda: table(CORNERS, "café,60,46,40,30"),
    "corners for sizes": lambda: coco(bbox=[40, 30, 60, 46]),
    "an unknown mode": lambda: coco(bbox=[40, 30, 60, 46], bbox_mode="XYXY"),
    "shares": lambda: table(CORNERS, f"café,{40 / 64},{30 / 48},{60 / 64},{46 / 48}"),
    "shares of a centre": lambda: table("image,label,x,y,w,h", "café," + SHARES.replace(" ", ",")),
    "an encoding": lambda: table(CORNERS, "café,40,30,60,46", "cp1252"),
    "the class's column": lambda: table("image,my kind,x1,y1,x2,y2,who", "café,40,30,60,46,me"),
    "a heading twice": lambda: table(f"{CORNERS},label", "café,40,30,60,46,7"),
    "an orphan": lambda: (yolo(f"0 {SHARES}"), write("x/gone.txt", f"0 {SHARES}")),
    "two class lists": lambda: (
        yolo(f"0 {SHARES}", "café\nbar"),
        write("x/data.yaml", "{names: [bar, café], train: .}"),
    ),
}


def assert_true_boxes(splits):
    records = [part.record(i) for part in splits.datasets.values() for i in range(len(part))]
    assert len(records) == len(NAMES)
    for record in records:
        assert record.bbox.round(3).tolist() == [BOX]
        assert splits.label_names[record.label[0]] == "café"


@pytest.mark.parametrize("name", MISTAKES)
def test_advice_works_beside_a_path(name):
    MISTAKES[name]()
    splits, typed = advised("data=x")
    assert typed
    assert_true_boxes(splits)


def test_advice_is_for_the_faulty_dataset_of_a_list_alone():
    table(CORNERS, "café,40,30,60,46", names=NAMES[:2])
    table(CORNERS, "café,40,30,20,16", file="x/b.csv", names=NAMES[2:])
    splits, typed = advised("data.train=[x/a.csv, x/b.csv]")
    assert typed == ["data.train.1.box_format=xywh"]
    assert_true_boxes(splits)


@pytest.mark.parametrize("values", [(1, 2), (255, 0)])
def test_the_classes_of_masks_are_proposed_from_the_boxes(values):
    rows = "".join(f"{name},zebra,40,30,60,46\n{name},ant,2,2,12,12\n" for name in NAMES)
    write("x/a.csv", f"{CORNERS}\n{rows}")
    mask = np.zeros((48, 64), np.uint8)
    mask[32:44, 42:58], mask[3:11, 3:11] = values
    Path("masks").mkdir()
    for name in NAMES:
        Image.fromarray(mask).save(f"masks/{name}")
    splits, _ = advised(
        "data=x", "data.train.masks=masks", "model={type: MultiTaskSSD, backbone: {type: Tiny}}"
    )
    train = splits.datasets["train"]
    assert train.mask_names[train.mask(0)[40, 50]] == "zebra"
    assert train.mask_names[train.mask(0)[5, 5]] == ("ant" if values[1] else "background")
