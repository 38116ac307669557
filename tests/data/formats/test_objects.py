"""Each object is trained on as what it is, or counted with its reason."""

import json

import pytest

from chainer_det.data import COCO, CSV, VOC, YOLO, LabelMe
from chainer_det.errors import UserError
from tests.data.formats.test_misreadings import BNDBOX, ROW, boxes, classes, found, image, voc
from tests.support import write

BRUSH = {
    "bbox": [8, 6, 32, 24],
    "iscrowd": 1,
    "segmentation": {"counts": [390] + [24, 24] * 31 + [24, 1170], "size": [48, 64]},
}
POLYGON = {"bbox": [44, 32, 16, 12], "segmentation": [[44, 32, 60, 32, 60, 44, 44, 44]]}


def coco(annotations, categories=("cat",), name="a.json", **more):
    image()
    categories = [c if isinstance(c, dict) else {"name": c} for c in categories]
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": id} | category for id, category in enumerate(categories, 1)],
        "annotations": [{"image_id": 1, "category_id": 1} | entry for entry in annotations],
    }
    return write(name, json.dumps(content | more))


@pytest.mark.parametrize(
    ("entries", "more", "n_trained"),
    [
        ([BRUSH, POLYGON], {}, 1),
        ([BRUSH], {}, 1),
        ([BRUSH, POLYGON], {"name": "instances_default.json"}, 2),
        ([BRUSH, POLYGON], {"licenses": [{"name": "", "id": 0, "url": ""}]}, 2),
        ([BRUSH | {"attributes": {"occluded": False}}, POLYGON], {}, 2),
        ([BRUSH | {"attributes": {"occluded": False, "is_crowd": True}}, POLYGON], {}, 1),
        ([POLYGON | {"iscrowd": 1}, BRUSH], {"name": "instances_default.json"}, 1),
    ],
)
def test_cvats_masks_are_objects_and_true_crowds_are_counted(entries, more, n_trained):
    path = coco(entries, **more)
    dataset = COCO(path)
    assert len(dataset[0][1]) == n_trained
    assert ("not trained on: 1" in found(dataset)) == (n_trained < len(entries))
    marked = [bool(entry.get("iscrowd")) for entry in entries]
    assert COCO(path, crowd_masks="crowds").record(0).crowd.tolist() == marked


def test_many_crowd_masks_from_an_unknown_tool_are_asked_about():
    path = coco([POLYGON, *(BRUSH | {"bbox": [x, 6, 9, 9]} for x in range(10))])
    with pytest.raises(UserError, match="10 of 11 annotations are masks"):
        COCO(path)
    assert len(COCO(path, crowd_masks="objects")[0][1]) == 11


@pytest.mark.parametrize(
    "first",
    ["_background_", "__background__", "Background", {"name": "pets", "supercategory": "none"}],
)
def test_an_unused_placeholder_is_no_class(first):
    path = coco([POLYGON | {"category_id": 2}], [first, {"name": "cat", "supercategory": "pets"}])
    dataset = COCO(path, masks=True)
    assert dataset.label_names == ("cat",) and dataset.category_ids == {"cat": 2}
    assert classes(dataset) == ["cat"] and dataset.mask(0).max() == 1
    assert len(COCO(path, placeholders="keep").label_names) == 2


def test_a_placeholders_boxes_are_counted_and_a_used_background_is_a_class():
    assert COCO(coco([POLYGON], ["background", "cat"])).label_names == ("background", "cat")
    write("classes.txt", "__ignore__\n_background_\ncat"), write("a.txt", f"{ROW}\n2{ROW[1:]}")
    voc(f"{BNDBOX}</object><object><name>__ignore__</name>{BNDBOX}")
    for dataset in (
        YOLO("."),
        VOC("."),
        CSV(write("a.csv", "a.png,1,1,9,9,__ignore__\na.png,1,1,9,9,cat")),
        COCO(coco([BRUSH, POLYGON | {"category_id": 2}], ["__ignore__", "cat"]), masks=True),
    ):
        assert dataset.label_names == ("cat",) and classes(dataset) == ["cat"]
        assert "placeholder class left out: 1" in found(dataset)
    assert dataset.mask(0).sum() == 16 * 12


def test_a_class_list_belongs_to_its_own_folder():
    for folder, names in (("train", "cat dog"), ("val/a", "dog cat"), ("val/b", "bird")):
        image(f"{folder}/p.png"), write(f"{folder}/p.txt", ROW)
        write(f"{folder}/classes.txt", names.replace(" ", "\n"))
    dataset = YOLO(".", "val")
    assert classes(dataset, 0) == ["dog"] and classes(dataset, 1) == ["bird"]
    assert classes(YOLO(".", "val", class_lists="description"), 1) == ["cat"]
    description = write("data.yaml", "{names: [cat, dog], train: train, val: val/a}")
    assert classes(YOLO(description)) == ["cat"]
    with pytest.raises(UserError, match=r"val/a/classes.txt calls class 0 'dog'"):
        YOLO(description, "val")
    assert classes(YOLO(description, "val", class_lists="folder")) == ["dog"]


def test_a_labelme_mask_includes_its_second_corner():
    image()
    shapes = [{"label": "cat", "points": [[8, 6], [x, 29]], "shape_type": "mask"} for x in (39, 8)]
    write("a.json", json.dumps({"shapes": shapes}))
    assert boxes(LabelMe(".")) == [[8, 6, 40, 30], [8, 6, 9, 30]]
    assert boxes(LabelMe(".", mask_corners="exclusive")) == [[8, 6, 39, 29]]


def test_shares_that_reach_past_the_first_pixel_are_refused():
    image()
    with pytest.raises(UserError, match="only if x and y are the box's centre"):
        CSV(write("a.csv", "image,x,y,w,h\na.png,0.8,0.8,0.3,0.3"))


def test_a_row_with_a_class_and_no_box_is_counted():
    image()
    rows = "a.png,1,1,9,9,cat\na.png,,,,,cat\na.png,,,,,"
    assert "no box left out: 1" in found(CSV(write("a.csv", rows)))
