"""`predict --pick`: unsure, rare, varied and unseen images come first."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from chainer_det.inference.picking import pick_images
from chainer_det.structures.threshold import Threshold
from tests.data.test_separation import scene
from tests.runs.test_seen_images import add_photos
from tests.support import train


def pick(found, count, pictures=None):
    """`found` has each image's labels and scores."""
    for n, name in enumerate(found):
        (pictures or {}).get(name, scene(n)).save(f"{name}.png")

    def detect(file, *_):
        labels, scores = np.array(found[file.stem]).reshape(-1, 2).T
        return SimpleNamespace(labels=labels.astype(int), scores=scores)

    detector = SimpleNamespace(stored=None, label_names="ab", detect=detect)
    files = [Path(f"{name}.png") for name in found]
    return [file.stem for file in pick_images(detector, files, count, Threshold(0.4))]


def test_unsure_images_and_rare_classes_come_first():
    found = {"sure": [(0, 0.99)] * 20, "empty": [], "unsure": [(0, 0.4)], "rare": [(1, 0.4)]}
    assert pick(found, 2) == ["rare", "unsure"] and len(pick(found, 9)) == 4


def test_a_picture_like_a_picked_one_comes_last():
    found = {"a": [(0, 0.4)] * 3, "like_a": [(0, 0.4)] * 2, "same": [(0, 0.4)] * 3, "b": [(0, 0.8)]}
    pictures = {"like_a": scene(0, 1, 1), "same": scene(0)}
    assert pick(found, 4, pictures) == ["a", "b", "like_a"]


def test_the_loop_from_picking_to_training_on(cli):
    add_photos("old", range(10))
    train("run", "data=old", "stop=[1,iteration]")
    add_photos("unlabelled", range(20, 26))
    shutil.copy("old/3.png", "unlabelled/known.png")
    options = ["--format=coco", "--out=new", "--threshold=0.1"]
    assert "Passing over 1 image" in cli("predict", "run", "unlabelled", "--pick=4", *options).all
    images = json.loads(Path("new/annotations/instances_default.json").read_text())["images"]
    assert len(images) == 4 and "known.png" not in str(images)
    trainer = train("next", "data=[old,new]", "weights=run", "stop=[1,iteration]")
    assert len(trainer.updater.get_iterator("main").dataset) == 11
