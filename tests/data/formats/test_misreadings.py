"""Ordinary files that are easy to misread or to refuse."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pycocotools.mask
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.data import COCO, CSV, VOC, YOLO, Shapes
from chainer_det.data.formats.parsing.geometry import around_rotated
from chainer_det.data.holdout import Holdout
from chainer_det.data.separation import Guard
from chainer_det.data.splits import combine
from chainer_det.errors import UserError
from chainer_det.reports.reading_results import read_results
from tests.support import blank_image, write

BOX = [8, 6, 40, 30]
TURNED = [12, 2, 36, 34]  # BOX, by a quarter turn about its centre.
ROW = "0 0.375 0.375 0.5 0.5"
BNDBOX = "<bndbox><xmin>9</xmin><ymin>7</ymin><xmax>41</xmax><ymax>31</ymax></bndbox>"


def image(path="a.png"):
    return blank_image(path, 64, 48)


def boxes(dataset, i=0):
    return dataset.record(i).bbox[:, [1, 0, 3, 2]].astype(float).round(2).tolist()


def classes(dataset, i=0):
    return [dataset.label_names[label] for label in dataset.record(i).label]


def found(dataset):
    return " ".join(map(str, dataset.verify()))


def coco(*annotations, size=64):
    image()
    content = {
        "images": [dict(id=1, file_name="a.png", width=size, height=48)],
        "categories": [dict(id=1, name="cat")],
        "annotations": [dict(image_id=1, category_id=1) | entry for entry in annotations],
    }
    return COCO(write("a.json", json.dumps(content)))


def voc(inner, stem="a", name="cat", head=""):
    image(f"{stem}.png")
    write(
        f"{stem}.xml", f"<annotation>{head}<object><name>{name}</name>{inner}</object></annotation>"
    )


def yolo(description="train: images\nnames: [cat]", **labels):
    for stem, text in labels.items():
        image(f"images/{stem}.png"), write(f"labels/{stem}.txt", text)
    return write("data.yaml", description)


@given(st.floats(-7, 7), st.floats(1, 99), st.floats(1, 99))
def test_the_box_around_a_rotated_one_touches_its_corners(angle, width, height):
    corners = np.array([complex(x * width, y * height) / 2 for x in (-1, 1) for y in (-1, 1)])
    corners = corners * np.exp(1j * angle) + complex(width, height) / 2
    expected = [corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()]
    assert around_rotated((0, 0, width, height), angle) == pytest.approx(expected, abs=1e-6)


def run_lengths():
    mask = np.zeros((48, 64), "u1", order="F")
    mask[6:30, 8:40] = 1
    return {"size": [48, 64], "counts": pycocotools.mask.encode(mask)["counts"].decode()}


XYWH = {"bbox": [8, 6, 32, 24]}


@pytest.mark.parametrize(
    ("entry", "expected", "notice"),
    [
        (XYWH | {"attributes": {"rotation": 90.0}}, TURNED, "rotated"),
        (XYWH | {"attributes": {"rotation": 0.0}}, BOX, ""),
        (XYWH | {"angle": 0.5}, BOX, "angle"),
        (XYWH | {"score": 0.5}, BOX, "confidence"),
        (XYWH | {"score": math.nan, "area": math.inf, "iscrowd": None}, BOX, ""),
        (XYWH | {"area": "", "iscrowd": "0", "image_id": 1.0}, BOX, ""),
        ({"bbox": ["8", "6", "32", "24"]}, BOX, ""),
        ({"bbox": "[8, 6, 32, 24]"}, BOX, ""),
        ({"bbox": BOX, "bbox_mode": 0}, BOX, ""),
        ({"segmentation": [[8, 6, 20, 9, 9, 9], [40, 30, 20, 20, 30, 20]]}, BOX, "segmentation"),
        ({"bbox": None, "segmentation": run_lengths()}, BOX, "segmentation"),
        ({"segmentation": {"size": [48, 64], "counts": [49, 2, 3021]}}, [1, 1, 2, 3], "segment"),
    ],
)
def test_coco_fields(entry, expected, notice):
    dataset = coco(entry)
    assert boxes(dataset) == [expected] and not dataset.record(0).crowd.any()
    assert notice in found(dataset) if notice else not found(dataset)


@pytest.mark.parametrize(
    "entry", [{"bbox": []}, {}, {"bbox": [math.nan] * 4}, XYWH | {"category_id": None}]
)
def test_coco_drops_and_counts_an_entry_without_a_box(entry):
    dataset = coco(XYWH, entry)
    assert boxes(dataset) == [BOX] and "dropped: 1" in found(dataset)
    assert "annotations[1]" in found(dataset)


def test_coco_without_annotations_or_sizes():
    assert "size is given as 0" in found(coco(XYWH, size=0))
    dataset = COCO(write("b.json", '{"images": [{"id": 1, "file_name": "a.png"}]}'))
    assert boxes(dataset) == [] and "without `annotations`" in found(dataset)
    with pytest.raises(UserError, match="expected 4 numbers, got 5"):
        coco({"bbox": [24, 18, 32, 24, 90]})


def test_spellings_of_flags():
    entries = [{"difficult": 1}, {"attributes": {"Ignore": "true"}}, {"is_crowd": True}]
    record = coco(*({"bbox": [x, 6, 9, 9]} | entry for x, entry in enumerate(entries))).record(0)
    assert (record.difficult.tolist(), record.crowd.tolist()) == ([1, 1, 0], [0, 0, 1])
    voc(f"<iscrowd>1</iscrowd><Ignore>1</Ignore>{BNDBOX}")
    assert VOC(".").record(0).crowd.all() and VOC(".").record(0).difficult.all()
    text = "image,xmin,ymin,xmax,ymax,ignore,IsGroupOf\na.png,8,6,40,30,1,-1"
    record = CSV(write("a.csv", text)).record(0)
    assert record.difficult.all() and not record.crowd.any()


@pytest.mark.parametrize(
    ("inner", "expected", "notice"),
    [
        (f"{BNDBOX}<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>", TURNED, "rotated"),
        (f"<robndbox><cx>25</cx><cy>19</cy><w>32</w><h>24</h><angle>{math.pi / 2}</angle></robndbox>", TURNED, "rotated"),
        (BNDBOX.replace("</bndbox>", "<angle>30</angle></bndbox>"), BOX, "angle"),
        ("<polygon><x1>9</x1><y1>9</y1><x2>20</x2><y2>7</y2><x3>41</x3><y3>31</y3></polygon>", BOX, ""),
        (f"<my:note/><!-- x -->{BNDBOX}", BOX, ""),
    ],
    ids=range(5),
)  # fmt: skip
def test_voc_geometry(inner, expected, notice):
    voc(inner), write("labels/a.txt", ROW)
    assert boxes(VOC(".")) == [expected]
    assert notice in found(VOC(".")) if notice else not found(VOC("."))


@pytest.mark.parametrize(
    ("declared", "actual", "name"),
    [("gb2312", "gb18030", "喆𠮷"), ("Shift_JIS", "cp932", "①"), ("UTF-16", "utf-8", "é"), ("cp437", "cp437", "é")],
)  # fmt: skip
def test_xml_encodings(declared, actual, name):
    voc(BNDBOX, name=name)
    text = f'\n<?xml version="1.0" encoding="{declared}"?>' + Path("a.xml").read_text("utf-8")
    Path("a.xml").write_bytes(text.encode(actual))
    assert classes(VOC(".")) == [name]


@pytest.mark.parametrize(
    ("text", "options", "expected", "notice"),
    [
        ('image_id,width,height,bbox,source\na,64,48,"[8.0, 6.0, 32.0, 24.0]",x\na,64,48,[],x', {}, BOX, ""),
        ("image,label,xyxy\na.png,cat,8 6 40 30", {}, BOX, ""),
        ('image,at\na.png,"(8,6,40,30)"', {"columns": {"bbox": "at"}, "box_format": "xyxy"}, BOX, ""),
        ("image,x1,y1,x2,y2,x3,y3,x4,y4\na.png,8,9,20,6,40,20,30,30", {}, BOX, ""),
        ("image,label,cx,cy,w,h,Angle (deg)\na.png,cat,24,18,32,24,90", {}, TURNED, "rotated"),
        ("image,label,cx,cy,w,h,angle\na.png,cat,24,18,32,24,90", {}, BOX, "columns.degrees=7"),
        ("image,cx,cy,w,h,angle\na.png,24,18,32,24,1.5708", {"columns": {"radians": "angle"}}, TURNED, "rotated"),
        ("image,x,y,w,h,conf,img_w,img_h\na.png,8,6,32,24,.4,NaN,NaN", {}, BOX, "confidence"),
    ],
    ids=range(8),
)  # fmt: skip
def test_csv_geometry(text, options, expected, notice):
    image()
    dataset = CSV(write("a.csv", text), **options)
    assert boxes(dataset) == [expected]
    assert notice in found(dataset) if notice else not found(dataset)


def test_yolo_tracker_rows_and_triangles():
    dataset = YOLO(yolo(a=f"{ROW} 0.91 1", b=f"{ROW} 0.8 27"))
    assert boxes(dataset) == boxes(dataset, 1) == [BOX] and "track id" in found(dataset)
    dataset = YOLO(yolo(a="0 0 0.5 0.5 0.5 0.25 1", b="0 .125 .125 .625 .125 .625 .625 .2 .6"))
    assert boxes(dataset) == [[0, 24, 32, 48]] and boxes(dataset, 1) == [BOX]


def test_repeated_boxes():
    path = yolo(a=f"{ROW}\n0 .5 .5 .1 .1\n{ROW}", b=ROW)
    assert len(boxes(YOLO(path, repeated_boxes="keep"))) == 3 and "a.txt:3" in found(YOLO(path))
    dataset = YOLO(path)
    assert len(boxes(dataset)) == 2 and boxes(dataset, 1) == [BOX]


def test_file_names_that_differ_only_in_case():
    path = yolo("train: images\nnames: [upper, lower]", A=ROW, a="1" + ROW[1:], b=ROW)
    image("images/B.png"), image("images/C.png"), write("labels/c.txt", ROW)
    dataset = YOLO(path)
    assert {dataset.record(i).id: classes(dataset, i) for i in range(5)} == {
        "A": ["upper"], "a": ["lower"], "B": [], "b": ["upper"], "C": ["upper"],
    }  # fmt: skip
    voc(BNDBOX, "v/A", "upper", "<filename>a.png</filename>"), voc(BNDBOX, "v/a", "lower")
    write("v/train.txt", "a\nA.png"), write("v/Train.txt", "A")
    dataset = VOC("v", "train")
    assert [Path(dataset.record(i).file).name for i in (0, 1)] == ["a.png", "A.png"]
    assert classes(dataset, 0) == ["lower"] and len(VOC("v", "Train")) == 1
    assert CSV(write("t.csv", "/gone/v/A.jpg,1,1,9,9,x"), "v").record(0).file.endswith("A.png")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["A", "A"]),
        ({"classes": ["a"]}, ["a", "a"]),
        ({"classes": ["a", "A"]}, ["A", "a"]),
        ({"rename": {"A": "big", "a": "small"}}, ["big", "small"]),
        ({"rename": {"a": "small"}, "classes": ["A", "small"]}, ["A", "small"]),
        ({"label_names": ["a", "A"]}, ["A", "a"]),
    ],
)
def test_classes_that_differ_only_in_case(options, expected):
    path = yolo("train: images\nnames: [A, a]", x=f"{ROW}\n1 .5 .5 .1 .1")
    splits = combine(
        {"train": [YOLO(path)], "valid": [YOLO(path)]}, guard=Guard(overlap="allow"), **options
    )
    assert classes(splits.datasets["train"]) == classes(splits.datasets["valid"]) == expected


@pytest.mark.parametrize(
    ("images", "labels", "names"),
    [
        ("images", "labels", "classes.txt"),
        ("images", "labels", "labels/classes.txt"),
        (".", ".", "obj.names"),
        ("images/train", "labels/train", "classes.txt"),
        ("train", "train", "train/_darknet.labels"),
    ],
)
def test_yolo_without_a_description(images, labels, names):
    image(f"d/{images}/a.png"), write(f"d/{labels}/a.txt", ROW), write(f"d/{names}", "cat\n")
    assert boxes(YOLO("d")) == [BOX] and classes(YOLO("d")) == ["cat"]
    with pytest.raises(UserError, match="has no split 'val'"):
        YOLO("d", "val")


def test_yolo_never_takes_another_splits_images():
    image("images/train/a.png"), write("labels/train/a.txt", ROW)
    for val in ("/gone/other/images/train", "/gone/val/images/train/.."):
        path = write("data.yaml", f"names: [cat]\ntrain: images/train\nval: {val}")
        with pytest.raises(UserError, match="holds the images of `train: images/train`"):
            YOLO(path, "val")
    assert not found(YOLO(path, "train"))


def test_yolo_follows_ultralytics():
    image("sets/pets/images/a.png"), write("sets/pets/labels/a.txt", ROW)
    image("cfg/images/decoy.png"), write("cfg/labels/decoy.txt", ROW)
    Path("cfg/linked").symlink_to("../sets/pets/images")
    for place in ("path: sets/pets\ntrain: images", "train: linked", "train: ../sets/pets/images"):
        dataset = YOLO(write("cfg/data.yaml", f"{place}\nnc: 2"))
        assert (dataset.record(0).id, boxes(dataset), found(dataset)) == ("a", [BOX], "")
    assert dataset.label_names == ("class_0", "class_1")


def test_yolo_reads_rare_formats_that_have_labels():
    path = yolo(a=ROW)
    image("images/b.avif"), write("labels/b.txt", ROW), image("images/logo.gif")
    assert len(YOLO(path)) == 2 and "logo.gif" in found(YOLO(path))
    assert len(YOLO(path, skip_formats=["AVIF"], skip_bad_images=True)) == 1


def test_ids_are_unique_and_results_find_their_image():
    dataset = YOLO(yolo(**{"cam1/1": ROW, "cam2/1": ROW, "Cam2/1": ROW, "2": ROW}))
    assert [dataset.record(i).id for i in range(4)] == ["2", "Cam2/1", "cam1/1", "cam2/1"]
    row = {"image_id": 0, "category_id": 0, "bbox": [8, 6, 32, 24], "score": 1}
    for change, position in [
        ({"file_name": "/moved/images/cam2/1.png"}, 3),
        ({"file_name": "CAM1\\1.PNG"}, 2),
        ({"image_id": "Cam2/1"}, 1),
    ]:
        results = read_results(write("r.json", json.dumps([row | change])), dataset)
        assert [i for i, found in enumerate(results) if len(found)] == [position]
    with pytest.raises(UserError, match="could be any of"):
        read_results(write("r.json", json.dumps([row | {"file_name": "1.png"}])), dataset)
    joined = combine({"train": [Shapes(length=2), Shapes("more", 2)]}).datasets["train"]
    assert [joined.record(i).id for i in range(4)] == [0, 1, "0#2", "1#2"]


@pytest.mark.parametrize("seed", range(4))
def test_holdout_keeps_copies_together(seed):
    photos = {}
    for n, photo in enumerate("abcde"):
        for copy in range(2):
            photos[blank_image(f"{photo}_jpg.rf.{copy}f.png", 20 + 2 * n + copy).name] = photo
        photos[shutil.copy(f"{photo}_jpg.rf.1f.png", f"copy {n}.png")] = photo
    table = write("a.csv", "".join(f"{file},1,1,9,9,cat\n" for file in photos))
    sources = {"train": [CSV(table)], "valid": [Holdout(0.4, seed)]}
    splits = combine(sources)
    train, valid = (
        [photos[Path(part.record(i).file).name] for i in range(len(part))]
        for part in splits.datasets.values()
    )
    assert len(valid) == 6 and not set(train) & set(valid) and "valid" not in splits.problems


def test_a_dropped_fourth_array_is_reported():
    class Own(list):
        label_names = ("a",)

    own = Own([(np.zeros((3, 20, 30), "f"), [[0, 0, 9, 9]], [0], np.ones((1, 20, 30)))])
    assert "item 4 is dropped" in str(*combine({"train": [own]}).problems["train"])
    assert len(combine({"train": [own]}, as_is=True).datasets["train"][0]) == 4
