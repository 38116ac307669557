"""No image is on both sides of a split, whatever its name, its form or the data's history."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from chainer_det.data import CSV, Shapes, fingerprints, likeness, scan_cache
from chainer_det.data.holdout import Holdout, Pool
from chainer_det.data.seen import Role, SeenImages
from chainer_det.data.separation import Guard, separate
from chainer_det.data.splits import combine
from chainer_det.errors import UserError
from tests.support import write


def scene(seed, shift=0, noise=0):
    """A smooth picture, seen from `shift` pixels further right."""
    wide = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 24, 3), "u1"))
    pixels = np.asarray(wide.resize((384, 96), Image.Resampling.BICUBIC))[:, shift : shift + 96]
    grain = np.random.default_rng(noise).integers(-2, 3, pixels.shape) if noise else 0
    return Image.fromarray((pixels + grain).clip(0, 255).astype("u1"))


def table(name, pictures):
    for file, picture in pictures.items():
        if picture:
            picture.save(file)
    return CSV(write(f"{name}.csv", "".join(f"{file},1,1,30,30,cat\n" for file in pictures)))


def files(splits, split):
    dataset = splits.datasets[split]
    return [Path(dataset.record(i).file).stem for i in range(len(dataset))]


def pool(ids, classes=None):
    """Unrelated images, known by their numbers."""
    prints = np.array([fingerprints.of_content(b"%d" % i) for i in ids])
    shown = [frozenset(classes[i] if classes else [0]) for i in ids]
    return Pool([f"{i}.jpg" for i in ids], prints, shown)


def test_copies_of_validation_images_leave_the_training_data():
    train = table(
        "train", {f"{c}.png": scene(n) for n, c in enumerate("abcd")} | {"e_jpg.rf.1.png": scene(4)}
    )
    shutil.copy("a.png", "same.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    scene(2).rotate(90).save("turned.jpg", exif=turned)
    others = {
        "large.jpg": scene(1).resize((300, 300)),
        "e_jpg.rf.2.png": scene(5),
        "new.png": scene(6),
    }
    sources = {
        "train": [train],
        "valid": [table("valid", {"same.png": None, "turned.jpg": None} | others)],
    }
    splits = combine(sources)
    assert files(splits, "train") == ["d"] and len(files(splits, "valid")) == 5
    assert "since data.valid has them: 4" in str(splits.problems["train"][-1])
    splits = combine(sources, guard=Guard(overlap="drop_from_valid"))
    assert files(splits, "valid") == ["new"] and len(files(splits, "train")) == 5
    splits = combine(sources, guard=Guard(overlap="allow"))
    assert len(files(splits, "train")) == len(files(splits, "valid")) == 5


def test_validating_on_the_training_data_must_be_asked_for():
    with pytest.raises(UserError, match=r"data\.overlap=allow"):
        combine({"train": [Shapes(length=3)], "valid": [Shapes(length=5)]})


def test_photos_of_a_fixed_camera_are_no_copies():
    train = table("train", {f"{c}.png": scene(0, noise=ord(c)) for c in "abcd"})
    valid = table("valid", {f"{c}.png": scene(0, noise=ord(c)) for c in "xy"})
    assert len(files(combine({"train": [train], "valid": [valid]}), "train")) == 4


@pytest.mark.parametrize("seed", range(3))
def test_nearly_equal_pictures_stay_on_one_side(seed):
    pictures = {
        f"{c}{d}.png": scene(ord(c), ord(d) % 2, ord(d)) for c in "abcdefghij" for d in "xyz"
    }
    splits = combine({"train": [table("all", pictures)], "valid": [Holdout(0.2, seed)]})
    train, valid = ({name[0] for name in files(splits, split)} for split in ("train", "valid"))
    assert (len(train), len(valid)) == (8, 2)


@pytest.mark.parametrize("name", ["{c}_frame_{n}.png", "{c}{n:03}.png", "{running}.png"])
def test_a_clips_frames_stay_on_one_side(name):
    frames = [(c, n) for c in "abcde" for n in range(8)]
    clips = {name.format(c=c, n=n, running=i): (c, n) for i, (c, n) in enumerate(frames)}
    dataset = table("all", {file: scene(ord(c), 5 * n) for file, (c, n) in clips.items()})
    splits = combine({"train": [dataset], "valid": [Holdout()]})
    train, valid = ({clips[f"{f}.png"][0] for f in files(splits, s)} for s in ("train", "valid"))
    assert (len(train), len(valid)) == (4, 1)


@pytest.mark.parametrize("speed", [0, 4])
def test_a_single_clip_is_cut_with_a_gap(speed):
    dataset = table("all", {f"{n}.png": scene(0, speed * n, n + 1) for n in range(60)})
    splits = combine({"train": [dataset], "valid": [Holdout()]})
    assert list(map(int, files(splits, "train"))) == list(range(45))
    assert list(map(int, files(splits, "valid"))) == list(range(48, 60))
    assert "gap before the held-out ones: 3" in str(splits.problems["train"][-1])


@given(st.lists(st.sets(st.integers(0, 4), max_size=2), min_size=2, max_size=40), st.integers(0, 9))
def test_every_class_stays_in_training(classes, seed):
    classes = [*classes, {0}, {0}]
    kept = separate(
        {"train": pool(range(len(classes)), classes)}, {"valid": Holdout(0.2, seed)}, Guard()
    ).kept
    assert sorted([*kept["train"], *kept["valid"]]) == list(range(len(classes)))
    assert set().union(*(classes[i] for i in kept["train"])) == set().union(*classes)


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_class_reaches_both_sides(seed):
    classes = [{0, 1} if i in (3, 14) else {0} for i in range(30)]
    kept = separate(
        {"train": pool(range(30), classes)}, {"valid": Holdout(0.2, seed)}, Guard()
    ).kept
    assert len(kept["valid"]) == 6 and len({3, 14} & set(kept["valid"].tolist())) == 1


@given(st.lists(st.tuples(st.sets(st.integers(0, 60), min_size=5), st.integers(0, 1)), max_size=4))
def test_no_history_brings_a_trained_image_into_validation(steps):
    seen, trained = SeenImages(), set()
    for ids, seed in steps:
        ids, holdouts = np.array(sorted(ids)), {"valid": Holdout(0.2, seed)}
        try:
            result = separate({"train": pool(ids)}, holdouts, Guard(lambda _, seen=seen: seen))
        except UserError:
            assert len(set(ids) - trained) < 2
            continue
        assert not trained & set(ids[result.kept["valid"]])
        seen, trained = result.seen, trained | set(ids[result.kept["train"]])
        again = separate({"train": pool(ids)}, holdouts, Guard(lambda _, seen=seen: seen))
        assert all(np.array_equal(again.kept[name], kept) for name, kept in result.kept.items())


def test_new_images_are_split_by_the_fraction():
    trained = SeenImages.of({Role.TRAIN: pool(range(200)).prints}, {})
    kept = separate(
        {"train": pool(range(250))}, {"valid": Holdout()}, Guard(lambda _: trained)
    ).kept
    assert len(kept["valid"]) == 10 and kept["valid"].min() >= 200


def test_close_looks_are_found_among_many():
    rng, prints = np.random.default_rng(0), np.zeros(20_000, fingerprints.FINGERPRINT)
    bits = rng.random((10_000, 256)) < 0.5
    changed = bits ^ (rng.random(bits.shape).argsort(axis=1) < likeness.SAME)
    prints["look"] = np.packbits(np.vstack([bits, changed]), axis=1).view("<u8")
    groups = likeness.groups_of(20_000, likeness.close_pairs(prints, likeness.SAME))
    np.testing.assert_array_equal(groups, np.tile(np.arange(10_000), 2))


def test_the_cache_follows_a_changed_file(monkeypatch):
    monkeypatch.setattr(scan_cache, "SETTLING_SECONDS", -1)
    monkeypatch.setattr(fingerprints, "_WORTH_CACHING", -1)
    scene(0).save("a.bmp"), scene(1).save("b.bmp")
    first = fingerprints.of_files(["a.bmp", "b.bmp"])
    shutil.copy2("a.bmp", "b.bmp")
    assert first[0] != first[1] and (fingerprints.of_files(["a.bmp", "b.bmp"]) == first[0]).all()
