import json

import pytest
from chainer.datasets import ConcatenatedDataset
from chainercv.datasets import COCOBboxDataset, VOCBboxDataset, voc_bbox_label_names

from chainer_det.data.splits import combine
from chainer_det.errors import UserError
from tests.support import blank_image, write


def voc(kind=VOCBboxDataset):
    box = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>30</xmax><ymax>30</ymax></bndbox>"
    dog = f"<object><name>dog</name><difficult>0</difficult>{box}</object>"
    write("voc/Annotations/a.xml", f"<annotation>{dog}</annotation>")
    write("voc/ImageSets/Main/train.txt", "a")
    blank_image("voc/JPEGImages/a.jpg")
    return kind("voc")


def first_class(dataset, **settings):
    splits = combine({"train": [dataset]}, **settings)
    return splits.label_names[splits.datasets["train"][0][2][0]], len(splits.label_names)


def test_voc_has_its_twenty_names():
    assert first_class(voc()) == first_class(voc(), as_is=True) == ("dog", 20)
    assert first_class(ConcatenatedDataset(voc(), voc().slice[:1])) == ("dog", 20)


def test_classes_choose_among_them_or_replace_them():
    assert first_class(voc(), classes=["cat", "dog"]) == ("dog", 2)
    assert first_class(voc(), classes=[n.upper() + "S" for n in voc_bbox_label_names]) == (
        "DOGS",
        20,
    )


def test_a_subclass_that_reads_its_own_labels_gets_none():
    class Own(VOCBboxDataset):
        def _get_annotations(self, i):
            return super()._get_annotations(i)

    with pytest.raises(UserError, match="Own has no `label_names`"):
        first_class(voc(Own))


def test_coco_has_the_names_of_its_file():
    blank_image("coco/images/train2017/a.jpg")
    box = {"image_id": 1, "category_id": 3, "bbox": [1, 1, 9, 9], "area": 81, "iscrowd": 0}
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [box],
        "categories": [{"id": 7, "name": "nut"}, {"id": 3, "name": "bolt"}],
    }
    write("coco/annotations/instances_train2017.json", json.dumps(content))
    assert first_class(COCOBboxDataset("coco")) == ("bolt", 2)
