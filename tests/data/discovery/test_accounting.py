"""No labelled image under `data=PATH` is left out in silence, and each printed choice works."""

import glob
import json
import os
import re
import shlex
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from chainer_det import load_config
from chainer_det.builder.datasets import build_data
from chainer_det.errors import UserError
from chainer_det.runtime.world import Alone
from tests.data.discovery.test_layouts import coco, cvat, labelme, table, voc, yolo
from tests.support import SHARED, needs_shared, write


def photos(folder, start=0):
    """Three different pictures, whose names repeat between folders unless `start` differs."""
    paths = [Path(f"x/{folder}/{start + i}.png") for i in range(3)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(bytes(path)))
        Image.fromarray(rng.integers(256, size=(40, 40), dtype=np.uint8)).save(path)
    return paths


def used(*overrides):
    """For each split, its images' paths."""
    splits = build_data(load_config("finetune", overrides), Alone())
    return {
        name: sorted(os.path.relpath(part.record(i).file) for i in range(len(part)))
        for name, part in splits.datasets.items()
    }


def everything(splits):
    return sorted(file for files in splits.values() for file in files)


def question(*overrides):
    """The first line of the error, and by purpose the overrides of each choice."""
    with pytest.raises(UserError, match="Choose one of these") as raised:
        load_config("finetune", overrides)
    first, *lines = str(raised.value).splitlines()
    return first, list(zip(lines[::2], map(shlex.split, lines[1::2]), strict=True))


def listed(file, pictures, prefix=""):
    write(f"x/{file}", "".join(f"{prefix}{picture.name}\n" for picture in pictures))


def beside(labeller, *folders):
    for folder in folders:
        labeller(folder, photos(folder))


def yolo_beside(folder, pictures):
    yolo(folder, pictures, "classes.txt", "cat")


def yolo_folders(*folders, text="names: [cat]\ntrain: images/train\nval: images/val"):
    for folder in folders:
        yolo(f"labels/{folder}", photos(f"images/{folder}"), text=text)


def stale_yolo_list():
    yolo(".", photos(".") + photos(".", 3), "aerial.names", "cat")
    listed("train.txt", photos("."))


def stale_voc_lists():
    voc("Annotations", [p for start in (0, 3, 6) for p in photos("JPEGImages", start)])
    listed("ImageSets/Main/train.txt", photos("JPEGImages"))
    listed("ImageSets/Main/val.txt", photos("JPEGImages", 3))


def stale_ultralytics_lists():
    pictures = [p for start in (0, 3, 6) for p in photos("images", start)]
    yolo("labels", pictures, text="{names: [cat], train: train.txt, val: val.txt}")
    listed("train.txt", pictures[:3], "./images/"), listed("val.txt", pictures[3:6], "./images/")


def linked_images():
    stale_ultralytics_lists()
    os.rename("x/images", "photos"), os.symlink("../photos", "x/images")


def files(labeller, *names):
    for position, name in enumerate(names):
        labeller(name, photos("images", 3 * position))


def two_exports():
    for folder in ("a/train", "a/valid", "b/train", "b/valid"):
        coco(f"{folder}/_annotations.coco.json", photos(folder))


# Each has several readings, or one that leaves three labelled images out.
INCOMPLETE = {
    "a stale YOLO list": stale_yolo_list,
    "stale VOC lists": stale_voc_lists,
    "stale Ultralytics lists": stale_ultralytics_lists,
    "stale lists with a test": lambda: (
        stale_voc_lists(),
        os.rename("x/ImageSets/Main/val.txt", "x/ImageSets/Main/test.txt"),
    ),
    "images behind a link": linked_images,
    "a YOLO folder in no split": lambda: yolo_folders("train", "val", "night"),
    "a YOLO class folder named train": lambda: beside(yolo_beside, "bus", "train"),
    "a second COCO file": lambda: files(coco, "train.json", "val.json", "batch2.json"),
    "two COCO batches": lambda: files(coco, "batch1.json", "batch2.json"),
    "a COCO file beside instances": lambda: files(coco, "instances_default.json", "more.json"),
    "a COCO file far down": lambda: files(coco, "all.json", "new/may/2/more.json"),
    "a second table": lambda: files(table, "train.csv", "extra.csv"),
    "a VOC folder beside train": lambda: beside(voc, "train", "dev"),
    "a VOC folder beside the splits": lambda: beside(voc, "train", "valid", "later/may"),
    "a LabelMe folder beside the splits": lambda: beside(labelme, "train", "test", "more"),
    "a site beside a test folder": lambda: beside(voc, "airport", "test_track"),
    "a folder in another format": lambda: (beside(voc, "train", "val"), beside(labelme, "a/b")),
    "a CVAT task further down": lambda: (
        beside(voc, "train", "val"),
        cvat("tasks/7/annotations.xml", photos("tasks/7/images")),
    ),
    "two exports": two_exports,
}


@pytest.mark.parametrize("name", INCOMPLETE)
def test_images_left_out_are_counted_and_each_choice_does_what_it_says(name):
    INCOMPLETE[name]()
    present = sorted(glob.glob("x/**/*.png", recursive=True))
    first, choices = question("data=x")
    assert "more than one way" in first or f"{len(present)} labelled images, and 3 of" in first
    assert choices[0][0] == "To use all labelled images:"
    for purpose, overrides in choices:
        splits = used("data=x", *overrides)
        assert splits == used(*overrides)
        if left_out := re.match(r"To leave out (\d+)", purpose):
            assert len(set(everything(splits))) == len(present) - int(left_out[1]) < len(present)
        elif "alone" not in purpose:
            assert everything(splits) == present


def test_added_images_join_the_split_that_their_path_names():
    two_exports()
    splits = used(*question("data=x")[1][0][1])
    assert all(len(f) == 6 and all(name in file for file in f) for name, f in splits.items())


def test_one_split_given_as_a_path_is_accounted_for():
    beside(voc, "train", "valid", "later")
    assert len(used("data.train=x/train", "data.valid=x")["valid"]) == 3
    _, choices = question("data.train={path: x, use_difficult: true}")
    assert len(used(*choices[0][1])["train"]) == 6 and "use_difficult" in choices[0][1][0]
    assert len(everything(used("data=x", "data.test=x/later"))) == 9


def voc_by_class(*classes):
    for name in classes:
        voc(f"Annotations/{name}", photos(f"JPEGImages/{name}"))


def split_from_originals():
    beside(voc, "all")
    for split, stems in (("train", "01"), ("val", "2")):
        Path("x", split).mkdir()
        for file in Path("x/all").glob(f"[{stems}].*"):
            shutil.copy(file, f"x/{split}")


def with_a_run():
    beside(voc, "train", "val")
    beside(voc, "runs/1/pictures"), write("x/runs/1/run.json", "{}")
    write("x/runs/1/config.yaml", "")


def with_an_empty_val():
    yolo_folders("train"), Path("x/images/val").mkdir()


@pytest.mark.parametrize(
    ("make", "n_images"),
    [
        (lambda: voc_by_class("bus", "car", "train"), 9),
        (lambda: beside(voc, "airport", "train_station"), 6),
        (lambda: beside(labelme, "bus", "car", "train"), 9),
        (lambda: beside(voc, *(f"site{i}" for i in range(32)), "train_station"), 99),
        (lambda: (beside(voc, "train", "val"), coco("old/v1/a.json", photos("val"), "val/")), 6),
        (lambda: (beside(voc, "train", "val"), photos("unlabelled"), write("x/a.txt", "")), 6),
        (lambda: yolo_folders(".", text="{names: [cat], train: train.txt, val: val.txt}"), 3),
        (lambda: yolo_folders(".", text="names: [cat]"), 3),
        (split_from_originals, 3),
        (with_a_run, 6),
        (with_an_empty_val, 3),
    ],
)
def test_where_the_meaning_is_plain_nothing_is_asked(make, n_images):
    make()
    splits = used("data=x")
    assert len(everything(splits)) == len(set(everything(splits))) == n_images and splits["valid"]


def test_labelme_files_that_hold_their_images_are_counted():
    beside(labelme, "train", "val")
    write("x/mail/0.json", json.dumps({"shapes": [], "imagePath": "0.png", "imageData": "AAAA"}))
    assert "7 labelled images, and 1 of them" in question("data=x")[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.json", '// May\n{"images": [{'), ("a.csv", "image,xmin,ymin,xmax,ymax\n\0,1")],
)
def test_a_damaged_annotation_file_is_not_passed_over(name, text):
    beside(voc, "train", "val"), write(f"x/new/{name}", text)
    assert f"labels are in new/{name}" in question("data=x")[0]


def test_every_subset_of_a_cvat_project_is_read():
    pictures = [p for subset in ("train", "trainval", "val") for p in photos(f"images/{subset}")]
    cvat("annotations.xml", pictures)
    text = Path("x/annotations.xml").read_text()
    write("x/annotations.xml", text.replace("<subset>trainval</subset>", ""))
    assert {name: len(part) for name, part in used("data=x").items()} == {"train": 6, "valid": 3}


def test_a_list_of_images_is_a_dataset():
    stale_yolo_list(), listed("night.txt", photos(".", 3))
    assert used("data.train=x/night.txt") == {"train": ["x/3.png", "x/4.png", "x/5.png"]}
    shutil.rmtree("x"), stale_voc_lists(), listed("night.txt", photos("JPEGImages", 6))
    assert used("data.train=x/night.txt")["train"] == list(map(str, photos("JPEGImages", 6)))


def test_a_held_out_part_takes_the_options_that_train_has():
    beside(voc, ".")
    options = "data={path: x, train: {exif: ignore}, valid: {exif: ignore, fraction: 0.5}}"
    assert load_config("finetune", [options])["data"]["valid"] == {
        "type": "Holdout",
        "fraction": 0.5,
    }


@needs_shared
@pytest.mark.parametrize("name", ["coco-people", "facades", "glue-tubes", "hit-uav-obb"])
def test_real_datasets_leave_nothing_out(name):
    assert load_config("finetune", [f"data={SHARED / name}"])["data"]["test"]
