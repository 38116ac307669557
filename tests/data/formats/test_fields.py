"""Outlines, turned boxes and keypoints, as each format writes them."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO as Reference

from chainer_det.data import COCO, CVAT, VOC, YOLO, LabelMe
from chainer_det.data.formats.parsing import json_file
from chainer_det.data.separation import Guard
from chainer_det.data.splits import combine
from chainer_det.errors import UserError
from tests.support import SHARED, blank_image, needs_shared, write

pytestmark = pytest.mark.filterwarnings("ignore:__array__")

ALL = ["outlines", "corners", "keypoints"]
SIZE = (50, 100)
TRIANGLE = [10, 5, 60, 5, 10, 45]
# A box of 20 by 10 around (50, 25), turned clockwise by the angle whose sine is 0.6.
TURNED, DEGREES = [[45, 15], [61, 27], [55, 35], [39, 23]], np.degrees(np.arcsin(0.6))
BRUSH = np.array([[0, 1, 1, 1], [0, 1, 0, 0], [1, 1, 0, 1]], bool)  # At x 70, y 30.


def coco(entries, category=None, **options):
    blank_image("a.png", 100, 50)
    content = {
        "images": [{"id": 1, "file_name": "a.png", "height": 50, "width": 100}],
        "categories": [{"id": 1, "name": "cat", **(category or {})}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": [10, 5, 50, 40]} | e for e in entries
        ],
    }
    return COCO(write("a.json", json.dumps(content)), **options)


def yolo(rows, more="", **options):
    blank_image("images/a.png", 100, 50)
    write("labels/a.txt", rows)
    return YOLO(write("data.yaml", f"train: images\nnames: [cat]\n{more}"), **options)


def labelme(shapes, **options):
    blank_image("set/a.png", 100, 50)
    write("set/a.json", json.dumps({"shapes": shapes, "imagePath": "a.png"}))
    return LabelMe("set", **options)


def shape(kind, points, label="cat", **more):
    return {
        "label": label,
        "shape_type": kind,
        "points": np.reshape(points, (-1, 2)).tolist(),
        **more,
    }


def cvat(shapes, **options):
    blank_image("a.png", 100, 50)
    image = f'<image name="a.png" width="100" height="50">{shapes}</image>'
    return CVAT(write("a.xml", f"<annotations>{image}</annotations>"), **options)


def voc(shapes, **options):
    blank_image("voc/a.png", 100, 50)
    write("voc/a.xml", f"<annotation><object><name>cat</name>{shapes}</object></annotation>")
    return VOC("voc", **options)


def tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def shares(points):
    return " ".join(map(str, (np.reshape(points, (-1, 2)) / (100, 50)).ravel()))


def skeleton(group=""):
    return (
        f'<skeleton label="cat" {group}><points label="left" points="20,10" outside="0"/>'
        '<points label="right" points="40,30" occluded="1"/>'
        '<points label="tail" points="1,1" outside="1"/></skeleton>'
    )


POLYGON = tags(polygon=tags(x1=11, y1=6, x2=61, y2=6, x3=11, y3=46))
POSE, NAMES = [20, 10, 2, 40, 30, 1, 0, 0, 0], ["left", "right", "tail"]
CASES = {
    ("outlines", "coco"): lambda **o: coco([{"segmentation": [TRIANGLE]}], **o),
    ("outlines", "yolo"): lambda **o: yolo(f"0 {shares(TRIANGLE)}", **o),
    ("outlines", "labelme"): lambda **o: labelme([shape("polygon", TRIANGLE)], **o),
    ("outlines", "cvat"): lambda **o: cvat('<polygon label="cat" points="10,5;60,5;10,45"/>', **o),
    ("outlines", "voc"): lambda **o: voc(
        tags(bndbox=tags(xmin=11, ymin=6, xmax=61, ymax=46)) + POLYGON, **o
    ),
    ("corners", "coco"): lambda **o: coco(
        [{"bbox": [40, 20, 20, 10], "attributes": {"rotation": DEGREES}}], **o
    ),
    ("corners", "yolo"): lambda **o: yolo(f"0 {shares(TURNED)}", **o),
    ("corners", "labelme"): lambda **o: labelme([shape("rotation", TURNED)], **o),
    ("corners", "cvat"): lambda **o: cvat(
        f'<box label="cat" xtl="40" ytl="20" xbr="60" ybr="30" rotation="{DEGREES}"/>', **o
    ),
    ("corners", "voc"): lambda **o: voc(
        tags(robndbox=tags(cx=51, cy=26, w=20, h=10, angle=np.radians(DEGREES))), **o
    ),
    ("keypoints", "coco"): lambda **o: coco([{"keypoints": POSE}], {"keypoints": NAMES}, **o),
    ("keypoints", "yolo"): lambda **o: yolo(
        "0 .3 .4 .2 .4 .2 .2 2 .4 .6 1 0 0 0", "kpt_shape: [3, 3]\nflip_idx: [1, 0, 2]", **o
    ),
    ("keypoints", "cvat"): lambda **o: cvat(
        skeleton('group_id="4"')
        + '<box label="cat" xtl="9" ytl="9" xbr="60" ybr="40" group_id="4"/>',
        **o,
    ),
}


@pytest.mark.parametrize(("name", "format"), CASES)
def test_a_field_is_offered_and_read_only_when_asked_for(name, format):
    plain, rich = CASES[name, format](), CASES[name, format](fields=ALL)
    assert name in plain.available_fields and not plain.sample(0).instances.fields
    assert plain.available_fields == rich.available_fields <= {name, "outlines"}
    np.testing.assert_array_equal(plain.record(0).bbox, rich.record(0).bbox)
    expected = {"outlines": [TRIANGLE], "corners": TURNED, "keypoints": POSE}[name]
    for fields in (rich.record(0).fields, rich.sample(0).instances.fields):
        np.testing.assert_allclose(fields[name].tolist(), [expected], atol=1e-3)
    assert rich.fields["keypoints"].mirrored == ((1, 0, 2) if name == "keypoints" else ())


def test_plain_boxes_offer_nothing_and_get_blank_rows():
    for dataset in (
        coco([{"segmentation": [[]], "keypoints": []}], fields=ALL),
        yolo("0 .5 .5 .2 .2", fields=ALL),
    ):
        assert not dataset.available_fields
        assert [dataset.record(0).fields[name].tolist() for name in ALL] == [[None], [None], [[]]]


def test_a_polygon_gives_the_smallest_turned_box_around_it():
    dataset = coco([{"segmentation": [[*np.ravel(TURNED).tolist(), 47, 21]]}], fields=["corners"])
    assert dataset.fields.keys() == {"corners"}
    np.testing.assert_allclose(
        sorted(dataset.record(0).fields["corners"].tolist()[0]), sorted(TURNED), atol=1e-3
    )


def test_objects_that_share_their_box_are_no_repeats_if_their_fields_differ():
    entries = [{"segmentation": [p]} for p in (TRIANGLE, [60, 45, 60, 5, 10, 45], TRIANGLE)]
    assert len(coco(entries).record(0).bbox) == 1
    assert len(coco(entries, fields=["outlines"]).record(0).bbox) == 2


def test_fields_stay_with_their_boxes_in_images_of_different_sizes():
    blank_image("images/0.png", 20, 200), write("labels/0.txt", "0 .5 .5 0 0\n0 .1 .1 .9 .1 .9 .5")
    write("labels/1.txt", "0 0 0 1 0 1 1")  # Its image is missing.
    dataset = yolo(f"0 {shares(TRIANGLE)}", fields=["outlines"], skip_bad_images=True)
    found = [dataset.record(i).fields["outlines"].tolist() for i in range(len(dataset))]
    assert found == [[[[2, 20, 18, 20, 18, 100]]], [[TRIANGLE]]]


def test_labelme_gives_points_to_the_object_of_their_group():
    dataset = labelme(
        [
            shape("point", [40, 30], "right", group_id=0),
            shape("rectangle", [70, 5, 90, 45], group_id=1),
            shape("rectangle", [10, 5, 60, 45], group_id=0),
            shape("point", [20, 10], "left", group_id=0),
            shape("point", [80, 10], "left"),
        ],
        fields=["keypoints"],
    )
    assert dataset.record(0).fields["keypoints"].tolist() == [[0] * 6, [20, 10, 2, 40, 30, 2]]
    assert "no single object has their group_id: 1" in str(dataset.verify()[0])


def test_a_skeleton_without_a_box_is_an_object():
    record = cvat(skeleton(), fields=["keypoints"]).record(0)
    assert record.bbox.tolist() == [[9, 19, 31, 41]]
    assert record.fields["keypoints"].tolist() == [POSE]


def test_splits_share_one_order_of_keypoints():
    train = coco([{"keypoints": POSE}], {"keypoints": NAMES}, fields=["keypoints"])
    valid = cvat(
        skeleton().replace("left", "x").replace("right", "left").replace('"x"', '"right"'),
        fields=["keypoints"],
    )
    assert valid.fields["keypoints"].names == ("right", "left", "tail")
    guard = Guard(overlap="allow")
    joined = combine({"train": [train], "valid": [valid]}, guard=guard).datasets["valid"]
    assert joined.record(0).fields["keypoints"].tolist() == [[40, 30, 1, 20, 10, 2, 0, 0, 0]]


def test_class_masks_from_labelme_and_cvat():
    png = io.BytesIO()
    Image.fromarray(BRUSH).save(png, "PNG")
    square = [10, 10, 30, 10, 30, 30, 10, 30]
    drawn = [
        shape("polygon", square),
        shape("mask", [70, 30, 73, 32], "dog", mask=base64.b64encode(png.getvalue()).decode()),
        shape("rectangle", [40, 0, 50, 5]),
        shape("circle", [85, 12, 85, 22], "dog"),
    ]
    xml = (
        '<polygon label="cat" points="10,10;30,10;30,30;10,30"/>'
        '<mask label="dog" rle="1, 3, 1, 1, 2, 2, 1, 1" left="70" top="30" width="4" height="3"/>'
        '<box label="cat" xtl="40" ytl="0" xbr="50" ybr="5"/>'
        '<ellipse label="dog" cx="85" cy="12" rx="10" ry="10"/>'
    )
    expected = 2 * (np.hypot(*np.mgrid[:50, :100] + 0.5 - [[[12]], [[85]]]) < 10)
    expected[10:30, 10:30], expected[30:33, 70:74], expected[:5, 40:50] = 1, 2 * BRUSH, -1
    for dataset in (labelme(drawn, masks=True), cvat(xml, masks=True)):
        np.testing.assert_array_equal(dataset.mask(0)[25:], expected[25:])
        assert (dataset.mask(0) != expected).sum() < 10  # On the circle's edge.
    holes = [
        shape("rectangle", [12, 12, 14, 14], "_background_"),
        shape("polygon", [0, 0, 35, 0, 35, 35, 0, 35], "__ignore__"),
    ]
    mask = labelme(drawn + holes, masks=True).mask(0)
    assert mask.diagonal()[[5, 11, 13, 20, 32, 40]].tolist() == [-1, 1, 0, 1, -1, 0]


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (
            lambda **o: coco([{"keypoints": POSE[:6]}], {"keypoints": NAMES}, **o),
            r"\[0\].keypoints: .* 3 points",
        ),
        (lambda **o: coco([{"keypoints": [1, 2, 7]}], **o), "visibility is not 0, 1 or 2"),
        (lambda **o: coco([{"keypoints": {"a": 1}}], **o), "expected a list of numbers"),
        (lambda **o: coco([{"segmentation": [[1, 2, 3]]}], **o), r"\[0\]: faulty .* odd number"),
        (lambda **o: coco([{"segmentation": {"size": SIZE, "counts": "~"}}], **o), "garbled"),
        (
            lambda **o: yolo("0 .5 .5 .2 .2 .1 .1", "kpt_shape: [2, 2]", **o),
            "a.txt:1: `kpt_shape` asks",
        ),
        (lambda **o: yolo("0 .5 .5 .2 .2 30 20", "kpt_shape: [1, 2]", **o), "looks like pixels"),
        (lambda **o: yolo("0 .5 .5 .2 .2", "kpt_shape: 17", **o), "`kpt_shape` must be"),
        (
            lambda **o: yolo("0 .5 .5 .2 .2", "kpt_shape: [2, 3]\nflip_idx: [1, 1]", **o),
            "`flip_idx` must",
        ),
        (lambda **o: labelme([shape("mask", [1, 1, 5, 5], mask="abcd")], **o), "not a PNG"),
        (
            lambda **o: cvat(
                '<mask label="m" rle="1, 3" left="1" top="1" width="4" height="3"/>', **o
            ),
            "`rle` does not fit",
        ),
    ],
)
def test_a_faulty_field_is_named_but_does_not_stop_a_run_of_boxes(read, message):
    with pytest.raises(UserError, match=message):
        read(fields=ALL)
    assert len(read().record(0).bbox) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_large_coco_file_is_read_as_a_small_one(encoding, monkeypatch):
    entries = [
        {"bbox": [i, 5, 9, 9], "segmentation": [TRIANGLE], "iscrowd": i == 3} for i in range(5)
    ]
    expected = coco(entries, fields=ALL).record(0).instances
    monkeypatch.setattr(json_file, "_LARGE", 0)
    monkeypatch.setattr("chainer_det.data.formats.coco._CHUNK", 2)
    Path("a.json").write_text(Path("a.json").read_text(), encoding)
    found = COCO("a.json", fields=ALL).record(0).instances
    assert found.bbox.tolist() == expected.bbox.tolist()
    for name, column in expected.fields.items():
        assert found.fields[name].tolist() == column.tolist()


@needs_shared
def test_real_outlines_and_keypoints_are_those_of_pycocotools():
    for name in ("facades", "nuclei", "coco-people"):
        dataset = COCO(
            SHARED / name / "val.json", SHARED / name / "images", fields=["outlines", "keypoints"]
        )
        reference, record = Reference(SHARED / name / "val.json"), dataset.record(1)
        entries = reference.imgToAnns[record.id]
        assert len(entries) == len(record.bbox) > 0
        for row, entry in enumerate(entries):
            if name == "coco-people":
                assert record.fields["keypoints"].tolist()[row] == entry["keypoints"]
                assert record.fields["keypoints"].mirrored[:5] == (0, 2, 1, 4, 3)
            else:
                mask = np.zeros(record.size, np.uint8)
                record.fields["outlines"].patch(row, record.size).paint(mask, 1)
                np.testing.assert_array_equal(mask, reference.annToMask(entry))


@needs_shared
def test_real_turned_boxes_agree_between_yolo_and_rolabelimg():
    root = SHARED / "hit-uav-obb"
    first = YOLO(root / "data.yaml", "val", fields=["corners"])
    second = VOC(root / "rolabelimg_val", images=root / "images/val", fields=["corners"])
    for i in range(0, len(first), 7):
        ours, theirs = (d.record(i).fields["corners"].points for d in (first, second))
        gaps = np.abs(ours[:, :, None] - theirs[:, None]).max(axis=3).min(axis=2)
        assert gaps.max(initial=0) < 1.1  # VOC's coordinates count from 1.
