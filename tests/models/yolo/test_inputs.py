"""Letterboxing, input sizes, augmentation and anchors."""

import colorsys

import chainer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.data.augment.darknet import DarknetDistort, DarknetJitter
from chainer_det.data.augment.scene import Scene
from chainer_det.models.auto import TrainingBoxes
from chainer_det.models.backbones.tiny import Tiny
from chainer_det.models.yolo.auto import fit_auto
from chainer_det.models.yolo.network import YOLOv3
from chainer_det.models.yolo.train_chain import LetterboxEncoder
from chainer_det.structures.samples import Sample
from tests.support import build, experiment

MODEL = YOLOv3(1, insize=(64, 96), backbone=Tiny(2), channels=2, depth=1)


def scene_with_white_box(height=60, width=80, iteration=0):
    image, box = np.zeros((height, width, 3), np.uint8), [height // 4, 0, height, width // 2]
    image[box[0] :, : box[3]] = 255
    return Scene(Sample.of(image, np.float32([box]), np.int32([0])), iteration)


@given(st.integers(40, 300), st.integers(40, 300), st.integers(0, 99))
def test_boxes_follow_the_pixels_through_jitter_and_letterbox(height, width, seed):
    scene, rng = scene_with_white_box(height, width), np.random.default_rng(seed)
    if seed % 2:
        DarknetJitter().apply(scene, rng)
        assert scene.size[0] == scene.size[1]
    image, (box,), _, _ = LetterboxEncoder(MODEL, (), None, 0)(scene, rng)
    white = np.argwhere(image[..., 0] > 200)
    np.testing.assert_allclose(box, [*white.min(axis=0), *white.max(axis=0) + 1], atol=1.5)
    assert image.shape == (64, 96, 3)


def test_distortion_stays_within_darknets_bounds():
    pixel, changes = np.uint8([[[60, 120, 90]]]), []
    for seed in range(200):
        scene = Scene(Sample.of(pixel, np.zeros((0, 4), "f"), np.int32([])))
        DarknetDistort().apply(scene, np.random.default_rng(seed))
        hue, saturation, value = colorsys.rgb_to_hsv(*scene.render((1, 1)).image[0, 0].tolist())
        changes.append([hue - 5 / 12, saturation / 0.5, value / 120])
    np.testing.assert_allclose(np.min(changes, axis=0), [-0.1, 1 / 1.5, 1 / 1.5], 0.06)
    np.testing.assert_allclose(np.max(changes, axis=0), [0.1, 1.5, 1.5], 0.06)


def test_the_size_changes_every_ten_iterations_and_with_the_seed():
    def widths(seed):
        encoder = LetterboxEncoder(MODEL, (64, 96, 128), 200, seed)
        return np.reshape([encoder.frame_at(t)[1] for t in range(240)], (24, 10))

    first = widths(0)
    assert (first == first[:, :1]).all() and set(first[:20].flat) == {64, 96, 128}
    assert (first[20:] == 128).all() and (first != widths(1)).any()
    with chainer.using_config("train", False):
        assert (widths(0) == 96).all()


def test_the_runs_seed_sizes_all_parts_of_a_batch_alike():
    experiment("yolo")
    chain = "train_chain={type: YOLOv3TrainChain, sizes: [32, 64, 96, 128]}"
    trainer = build(chain, "seed=5", "updater={type: StandardUpdater, accumulate: 2}")
    encoder = LetterboxEncoder(MODEL, (32, 64, 96, 128), None, 5)
    for t in range(0, 60, 10):
        batch = trainer.updater.get_iterator("main").batch_after(t)
        assert [(e[0].shape[1], e[3]) for e in batch] == [(encoder.frame_at(t)[1], t)] * 8


@pytest.mark.parametrize(("kind", "n_anchors"), [("YOLOv2", 5), ("YOLOv3", 9)])
def test_auto_fits_the_frame_and_the_anchors(kind, n_anchors):
    extents = np.array([[100, 200]] * 9 + [[400, 100]] * 5, float)
    settings = {"type": kind, "insize": "auto", "anchors": "auto"}
    fit_auto(
        settings,
        TrainingBoxes(np.tile([560.0, 2560], (14, 1)), extents, np.ones(14), np.zeros(14)),
        {},
    )
    assert settings["insize"] == [160, 672] and len(settings["anchors"]) == n_anchors
    areas = np.prod(settings["anchors"], axis=1)
    assert (np.diff(areas) >= 0).all()
    for extent in extents * 672 / 2560:
        assert np.abs(np.log(settings["anchors"] / extent)).max(axis=1).min() < 0.15


def test_unsuitable_anchors_get_advice_that_helps(cli):
    config, large = experiment("yolo"), "model.anchors=[[200,200],[300,300],[400,400]]"
    assert "set model.anchors=auto" in cli("check", config, large).out
    assert "model.anchors=auto" not in cli("check", config, "model.anchors=auto").out
    assert "each of the 3" in cli("check", config, "model.anchors=[[9,9]]", status=2).err
