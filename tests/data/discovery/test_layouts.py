"""`data: PATH` and `data.train: PATH`, on exports as tools lay them out."""

import json
import os
import shlex
from pathlib import Path

import pytest
import yaml

from chainer_det import load_config
from chainer_det.builder.datasets import build_data
from chainer_det.config.tree import plain
from chainer_det.errors import UserError
from chainer_det.runtime.world import Alone
from tests.support import SHARED, blank_image, experiment, needs_shared, write

SPLITS = ("train", "valid", "test")
YAML = "names: [cat]\ntrain: ../train/images\nval: ../valid/images\ntest: ../test/images\n"


def images(folder, split):
    """Three images whose names are the same in every split, and whose width tells the split."""
    return [blank_image(f"x/{folder}/{i}.png", 40 + SPLITS.index(split), 40) for i in range(3)]


def coco(file, pictures, prefix=""):
    content = {
        "images": [{"id": i, "file_name": prefix + p.name} for i, p in enumerate(pictures)],
        "annotations": [{"image_id": i, "category_id": 1, "bbox": [2, 2, 9, 9]} for i in range(3)],
        "categories": [{"id": 1, "name": "cat"}],
    }
    write(f"x/{file}", json.dumps(content))


def table(file, pictures, header="filename,xmin,ymin,xmax,ymax,class\n"):
    write(f"x/{file}", header + "".join(f"{p.name},2,2,11,11,cat\n" for p in pictures))


def cvat(file, pictures):
    box = '<box label="cat" xtl="2" ytl="2" xbr="11" ybr="11"/>'
    rows = "".join(
        f'<image name="{p.name}" subset="{p.parent.name}">{box}</image>' for p in pictures
    )
    tasks = "".join(f"<task><subset>{p.parent.name}</subset></task>" for p in pictures)
    write(
        f"x/{file}", f'<?xml version="1.0"?>\n<annotations><meta>{tasks}</meta>{rows}</annotations>'
    )


def voc(folder, pictures):
    box = "<bndbox><xmin>3</xmin><ymin>3</ymin><xmax>12</xmax><ymax>12</ymax></bndbox>"
    for picture in pictures:
        text = f"<annotation><object><name>cat</name>{box}</object></annotation>"
        write(f"x/{folder}/{picture.stem}.xml", text)


def labelme(folder, pictures):
    shape = {"label": "cat", "points": [[2, 2], [11, 11]], "shape_type": "rectangle"}
    for picture in pictures:
        content = {"shapes": [shape], "imagePath": picture.name}
        write(f"x/{folder}/{picture.stem}.json", json.dumps(content))


def yolo(folder, pictures, description="data.yaml", text=YAML):
    write(f"x/{description}", text)
    for picture in pictures:
        write(f"x/{folder}/{picture.stem}.txt", "0 0.5 0.5 0.2 0.2")


def voc_lists(split):
    voc(f"Annotations/{split}", images(f"JPEGImages/{split}", split))
    write(f"x/ImageSets/Main/{split}.txt", "".join(f"{split}/{i}\n" for i in range(3)))
    write("x/ImageSets/Main/trainval.txt", "train/0\nvalid/0")
    write("x/labels.txt", "cat")


def coco_2017(split):
    name = {"valid": "val2017"}.get(split, f"{split}2017")
    coco(f"annotations/instances_{name}.json", images(name, split))
    coco(f"annotations/person_keypoints_{name}.json", images(name, split))


def cvat_project(split):
    images(f"images/{split.title()}", split)
    cvat("annotations.xml", sorted(Path("x/images").rglob("*.png")))


LAYOUTS = {
    "roboflow coco": lambda s: coco(f"{s}/_annotations.coco.json", images(s, s)),
    "roboflow voc": lambda s: voc(s, images(s, s)),
    "roboflow yolo": lambda s: yolo(f"{s}/labels", images(f"{s}/images", s)),
    "roboflow darknet": lambda s: yolo(s, images(s, s), f"{s}/_darknet.labels", "cat"),
    "roboflow csv": lambda s: table(f"{s}/_annotations.csv", images(s, s)),
    "roboflow retinanet": lambda s: table(f"{s}/_annotations.csv", images(s, s), ""),
    "yolo classes": lambda s: yolo(f"labels/{s}", images(f"images/{s}", s), "classes.txt", "cat"),
    "voc lists": voc_lists,
    "voc by split": lambda s: voc(f"annotations/{s}", images(f"images/{s}", s)),
    "voc among images": lambda s: voc(f"images/{s}", images(f"images/{s}", s)),
    "coco 2017": coco_2017,
    "coco of cvat": lambda s: coco(f"annotations/instances_{s}.json", images(f"images/{s}", s)),
    "coco with paths": lambda s: coco(f"{s}.json", images(f"all/{s}_set", s), f"all/{s}_set/"),
    "csv by split": lambda s: table(f"{s}_labels.csv", images(f"images/{s}", s)),
    "labelme": lambda s: labelme(s, images(s, s)),
    "labelme apart": lambda s: labelme(f"labels/{s}", images(f"images/{s}", s)),
    "cvat project": cvat_project,
    "in a wrapper": lambda s: voc(f"download/export/{s}", images(f"download/export/{s}", s)),
}


def widths(*overrides, config="finetune"):
    """For each split, the widths of its images."""
    splits = build_data(load_config(config, overrides), Alone())
    assert splits.label_names == ("cat",)
    return {
        name: [dataset.record(i).size[1] for i in range(len(dataset))]
        for name, dataset in splits.datasets.items()
    }


def export(name, splits=SPLITS):
    for split in splits:
        LAYOUTS[name](split)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_split_gets_its_own_images(name):
    export(name)
    expected = {"train": [40] * 3, "valid": [41] * 3, "test": [42] * 3}
    assert widths("data=x") == widths(*(f"data.{s}=x" for s in SPLITS)) == expected


@pytest.mark.parametrize("name", [name for name in LAYOUTS if "roboflow" in name])
def test_validation_is_held_out_where_there_is_none(name):
    export(name, ["train", "test"])
    assert widths("data=x") == {"train": [40] * 2, "test": [42] * 3, "valid": [40]}
    assert widths("data=x/test") == {"train": [42] * 2, "valid": [42]}
    assert widths("data.train=[x, x/test]") == {"train": [40] * 3 + [42] * 3}


def test_a_test_split_without_labels_is_passed_over(caplog):
    export("roboflow yolo", ["train", "valid"])
    images("test/images", "test")
    assert widths("data=x").keys() == {"train", "valid"} and "has no labels" in caplog.text


def test_a_split_that_repeats_the_training_images_is_no_validation():
    yolo("labels", images("images", "train"), text="{names: [cat], train: images, val: images}")
    assert widths("data=x") == {"train": [40] * 2, "valid": [40]}
    os.rename("x", "yolo")
    export("voc lists", ["valid", "train"])
    os.rename("x/ImageSets/Main/train.txt", "x/ImageSets/Main/trainval.txt")
    with open("x/ImageSets/Main/trainval.txt", "a") as both:
        both.write(Path("x/ImageSets/Main/valid.txt").read_text())
    data = load_config("finetune", ["data=x"])["data"]
    assert (data["train"]["split"], data["valid"]["type"]) == ("trainval", "Holdout")


def test_labels_apart_from_their_images_and_beside_drawn_pictures():
    originals = images("../photos", "train")
    images("pictures", "test")
    coco("annotations.json", originals, "../photos/")
    assert widths("data.train=x") == widths("data.train=x/annotations.json") == {"train": [40] * 3}


def test_two_formats_ask_and_each_answer_works():
    pictures = images(".", "train")
    voc(".", pictures)
    coco("all.json", pictures)
    with pytest.raises(UserError, match="x can be read in more than one way") as raised:
        load_config("finetune", ["data=x"])
    answers = [shlex.split(line) for line in str(raised.value).splitlines()[1:]]
    types = [load_config("finetune", answer)["data"]["train"]["type"] for answer in answers]
    assert types == ["VOC", "COCO"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=0", "`train` is missing. Point at your images and annotations: data=PATH"),
        ("data=nowhere", "override data=nowhere: data: no such file or folder"),
        (
            "data=x/photos",
            "photos holds no COCO, VOC, YOLO, CSV, LabelMe, CVAT or DOTA annotations",
        ),
        ("data=x/broken", "a.json is damaged or of another format"),
        ("data=x/bare", "needs one data.yaml or classes.txt"),
        ("data=x/train/0.xml", "the VOC file of one image; give its folder"),
        ("data.train=x/photos/0.png", "data.train: .* is not an annotation file"),
        ("data={train: x, valid: x}", "(?s)data.valid: .*x has no valid split.*x/test.*x/train"),
    ],
)
def test_what_cannot_be_read_is_explained(override, message):
    export("roboflow voc", ["train", "test"])
    images("photos", "train")
    write("x/broken/a.json", "")
    write("x/bare/labels/a.txt", "0 0.5 0.5 0.2 0.2")
    with pytest.raises(UserError, match=message):
        load_config("finetune", [override])


def test_the_recipe_keeps_its_other_keys_and_loses_its_datasets():
    export("roboflow voc", ["train"])
    recipe = plain(load_config(experiment(), ["data.test={type: Shapes}"])["data"])
    expected = {key: value for key, value in recipe.items() if key != "test"} | {
        "train": {"type": "VOC", "root": str(Path("x/train").absolute()), "exif": "ignore"},
        "valid": {"type": "Holdout", "fraction": 0.5},
        "batch_size": 2,
    }
    more = ["data.batch_size=2", "data.valid.fraction=0.5", "data.train.exif=ignore"]
    write("base.yaml", "extends: exp.yaml\ndata: {test: {type: Shapes}}")
    write("x/short.yaml", "extends: ../base.yaml\ndata: .")
    write("long.yaml", "extends: base.yaml\ndata: {path: x, batch_size: 2}")
    for config, overrides in [
        ("base.yaml", ["data=x", *more]),
        ("base.yaml", [*more, "data=x"]),
        ("x/short.yaml", more),
        ("long.yaml", more[1:]),
        ("exp.yaml", ["data.train=x", "data.valid={type: Holdout}", *more]),
    ]:
        assert plain(load_config(config, overrides)["data"]) == expected


def test_a_run_spells_out_its_data_resumes_and_scores_a_folder(cli):
    export("roboflow coco")
    command = ["train", experiment(), "data=x", "out=run", "--resume", "latest"]
    assert "Found data.test: {type: COCO" in cli(*command, "stop=[1,iteration]").out
    saved = yaml.safe_load(Path("run/config.yaml").read_text())["data"]
    assert "path" not in saved and saved["test"]["images"] == str(Path("x/test").absolute())
    assert "changed since:\n  stop: [1, iteration] -> [2, iteration]\nTraining" in (
        cli(*command, "stop=[2,iteration]").out
    )
    assert json.loads(cli("eval", "run", "data.valid=[x/test, x]", "--json").out)["images"] == 6


@needs_shared
@pytest.mark.parametrize(
    ("name", "kind"),
    [("aquarium", "YOLO"), ("bccd", "VOC"), ("hit-uav", "VOC"), ("nuclei", "COCO")],
)
def test_real_exports(name, kind):
    data = load_config("finetune", [f"data={SHARED / name}"])["data"]
    for split, word in zip(SPLITS, ("train", "val", "test")):
        node = data[split]
        assert node["type"] == kind and "official" not in str(node)
        assert (node.get("split") or Path(node["annotations"]).stem) == word
