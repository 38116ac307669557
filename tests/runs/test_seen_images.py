"""Weights know their training images, wherever they go and however the data changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from chainer_det import evaluate, load_detector
from chainer_det.errors import UserError
from chainer_det.runs.stored_run import StoredRun
from tests.support import MODELS, build, experiment, train, write

SHORT = "stop=[1,iteration]"


def add_photos(folder, numbers, name="{}"):
    write(f"{folder}/classes.txt", "cat\n")
    for n in numbers:
        coarse = Image.fromarray(np.random.default_rng(n).integers(0, 256, (6, 6, 3), "u1"))
        coarse.resize((64, 64)).save(f"{folder}/{name.format(n)}.png")
        write(f"{folder}/{name.format(n)}.txt", "0 .5 .5 .5 .5\n")


def numbers_in(dataset):
    return {int(Path(dataset.record(i).file).stem.lstrip("x")) for i in range(len(dataset))}


def sides(trainer):
    training, validation = trainer.updater.get_iterator("main"), trainer.get_extension("validation")
    return numbers_in(training.dataset), numbers_in(validation.dataset)


def scored(cli, *arguments):
    cli("eval", *arguments, "--out=scored")
    rows = json.loads(Path("scored/detections.json").read_text())
    return {int(Path(row["file_name"]).stem.lstrip("x")) for row in rows}


@pytest.fixture
def first():
    """The training and validation images of a run on 20 photos."""
    add_photos("photos", range(20))
    return sides(train("run", "data=photos", SHORT))


def test_a_folder_may_grow_shrink_and_be_renamed(first, cli):
    trained, held = first
    shutil.rmtree("photos")
    present = set(range(40)) - {min(held), min(trained)}
    add_photos("photos", present, "x{}")
    assert scored(cli, "run") == held & present
    now_trained, now_held = sides(
        train("run", "data=photos", "stop=[2,iteration]", resume="latest")
    )
    assert not now_held & trained and now_held > held & present and len(now_held) == 7
    assert now_trained | now_held == present and scored(cli, "run") == now_held


def test_the_record_travels_in_the_file_and_is_inherited(first, cli):
    trained, held = first
    shutil.move("run/model.npz", "alone.npz")
    shutil.rmtree("run")
    assert scored(cli, "exp.yaml", "data=photos", "--weights=alone.npz") == held
    add_photos("others", range(50, 60))
    train("next", "data=others", "weights=alone.npz", SHORT)
    scores = evaluate("next", overrides=["data=photos"])
    assert (scores["images"], scores["seen_images_left_out"]) == (len(held), len(trained))


@pytest.mark.parametrize("has_valid", [False, True])
def test_a_list_of_folders_goes_on_with_the_validation_kept(has_valid):
    add_photos("old/train" if has_valid else "old", range(20))
    if has_valid:
        add_photos("old/valid", range(30, 34))
    trained, held = sides(train("run", "data=old", SHORT))
    add_photos("new", range(50, 60))
    now_trained, now_held = sides(train("next", "data=[old,new]", "weights=run", SHORT))
    assert (
        now_trained > trained and now_held >= held and len(now_held - held) == 2 * (not has_valid)
    )
    assert now_trained | now_held == trained | held | set(range(50, 60))


def test_new_data_is_scored_whole_and_seen_data_is_refused(first, cli):
    add_photos("new", range(50, 60))
    assert (
        scored(cli, "run", "data=new") == scored(cli, "run", "data.train=new") == set(range(50, 60))
    )
    add_photos("seen", sorted(first[0])[:3])
    error = cli("eval", "run", "data.valid=seen", status=2).err
    assert "trained on all 3 images" in error and "data.overlap=allow" in error
    assert len(scored(cli, "run", "data.valid=seen", "data.overlap=allow")) == 3


@pytest.mark.parametrize("family", MODELS)
def test_a_score_says_what_it_is_of(family, cli):
    experiment(family)
    train("run", "stop=[2,iteration]", "data.valid.length=1")
    scores = evaluate("run")
    assert (scores["weights"], scores["iteration"], scores["finished"]) == (
        "run/model.npz",
        2,
        True,
    )
    assert (
        scores["classes_without_boxes"][0] in cli("eval", "run").out.split("boxes in this data")[1]
    )


def test_an_unfinished_run_says_so(cli):
    train("run", SHORT)
    assert StoredRun.open(Path("run"), "best").is_finished
    trainer = build("out=run", resume="latest")
    trainer.extend(lambda t: setattr(t.stop_trigger, "signal", 2), name="_stop", priority=0)
    trainer.run()
    assert "model.npz, from iteration 2. The run is unfinished." in cli("eval", "run").out


def test_a_threshold_and_the_sizes_travel_with_their_weights():
    train("run", "threshold=best", "stop=[4,iteration]")
    best = load_detector("run").threshold()
    for name in ("model.npz", "best.npz"):
        assert load_detector("exp.yaml", shutil.copy(f"run/{name}", ".")).threshold() == best
    assert "best F1" in best.source


def test_a_damaged_record_is_noticed(first):
    content = bytearray(Path("run/model.npz").read_bytes())
    content[content.rindex(b'"threshold"') + 100] ^= 1
    Path("run/model.npz").write_bytes(content)
    with pytest.raises(UserError, match=r"model\.npz: damaged"):
        evaluate("run")
