import json

import pytest

from chainer_det.data import CSV
from chainer_det.errors import UserError
from chainer_det.reports.reading_results import read_results
from tests.support import blank_image, write

FILES = ("day/a.png", "night/a.png", "night/b.png")


def read(*edits, reduced=False):
    rows = [
        f"{blank_image(file)},1,1,9,9,{name}\n" for file, name in zip(FILES, ("cat", "dog", "dog"))
    ]
    dataset = CSV(write("a.csv", "".join(["image,xmin,ymin,xmax,ymax,label\n", *rows])))
    row = {"image_id": FILES[0], "category_id": 0, "bbox": [1, 2, 30, 40], "score": 0.5}
    file = write("found.json", json.dumps([row | edit for edit in edits]))
    return read_results(file, dataset, reduced)


@pytest.mark.parametrize(
    ("edit", "image", "label"),
    [
        ({}, 0, 0),
        ({"category_id": "1"}, 0, 1),
        ({"category_id": 0, "category_name": "Dog"}, 0, 1),
        ({"file_name": "B.PNG"}, 2, 0),
        ({"file_name": "D:\\elsewhere\\night\\a.png"}, 1, 0),
        ({"file_name": "a.png", "image_id": FILES[1]}, 1, 0),
    ],
)
def test_names_are_matched_before_ids(edit, image, label):
    found = read(edit)
    assert [len(own) for own in found] == [i == image for i in range(3)]
    assert found[image].bbox.tolist() == [[2, 1, 42, 31]] and found[image].label == label


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"file_name": "a.png", "image_id": 7}, "could be any of"),
        ({"file_name": "c.png"}, "is not among the data's images"),
        ({"category_name": "bird"}, "no class 'bird'"),
        ({"bbox": [30, 40, -5, 2]}, "x, y, width, height"),
    ],
)
def test_a_row_that_could_be_misread_is_named(edit, message):
    with pytest.raises(UserError, match=rf"found.json: \[1\]: .*{message}"):
        read({}, edit)


def test_dropped_classes_and_ids_that_may_count_from_one_are_pointed_out(caplog):
    assert sum(map(len, read({}, {"category_name": "bird"}, reduced=True))) == 1
    assert "1 detections are of classes that the config leaves out" in caplog.text
    assert "count from 0" not in caplog.text
    read({"category_id": 1})
    assert "count from 0" in caplog.text
