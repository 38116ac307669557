import random

import numpy as np
import pytest
from chainercv import transforms
from chainercv.links.model import ssd
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.data import Shapes
from chainer_det.data.augment.colour import RandomDistort
from chainer_det.data.augment.geometry import (
    PadAndCrop,
    RandomExpand,
    RandomFlip,
    RandomIoUCrop,
    RandomRotate90,
    ScaleJitter,
)
from chainer_det.data.augment.mixing import Mosaic
from chainer_det.data.augment.scene import Augmentation, Scene
from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.images import to_chw
from chainer_det.data.loading.pipeline import Pipeline
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import VOID, Record, Sample

BBOX = np.float32([[10, 20, 50, 70], [60, 90, 110, 150]])
LABEL = np.int32([0, 1])
GEOMETRY = [RandomExpand(2, 1, (0, 0, 0)), RandomIoUCrop(), RandomFlip(y_random=True)]


def painted():
    """Each box fills its own colour channel."""
    pixels = np.zeros((120, 160, 3), np.uint8)
    for channel, (top, left, bottom, right) in enumerate(BBOX.astype(int)):
        pixels[top:bottom, left:right, channel] = 255
    return pixels


@given(st.lists(st.sampled_from(GEOMETRY), max_size=5), st.integers(0, 9999), st.integers(60, 200))
def test_boxes_stay_on_their_objects(steps, seed, height):
    scene, rng = Scene(Sample.of(painted(), BBOX, LABEL)), np.random.default_rng(seed)
    for step in steps:
        step.apply(scene, rng)
    sample = scene.render((height, 150))
    pixels, bbox, label = sample.image, sample.instances.bbox, sample.instances.label
    assert pixels.shape == (height, 150, 3) and bbox.dtype == np.float32
    for box, channel in zip(bbox, label):
        rows, columns = np.nonzero(pixels[..., channel] > 127)
        seen = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
        np.testing.assert_allclose(box, seen, atol=1)


def test_deferred_steps_give_the_pixels_of_immediate_ones():
    pixels = Shapes().pixels(0)
    scene = Scene(Sample.of(pixels, BBOX, LABEL))
    scene.recolour(lambda p: 255 - p)
    scene.flip(1)
    scene.pad((200, 180), (30, 9), (1, 2, 3))
    scene.crop(10, 40, 120, 170)
    scene.flip(0)
    canvas = np.tile(np.uint8([1, 2, 3]), (200, 180, 1))
    canvas[30:158, 9:137] = 255 - pixels[:, ::-1]
    np.testing.assert_array_equal(scene.render(scene.size).image, canvas[10:120, 40:170][::-1])


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test on each column, at the 0.1% level."""
    for column, (a, b) in enumerate(zip(np.sort(ours, 0).T, np.sort(theirs, 0).T)):
        points = np.concatenate([a, b])
        gap = np.abs(
            np.searchsorted(a, points, "right") - np.searchsorted(b, points, "right")
        ).max()
        assert gap / len(a) < 1.95 * np.sqrt(2 / len(a)), f"statistic {column}"


def crop_statistics(size, bbox):
    first = bbox[0] / np.tile(size, 2) if len(bbox) else np.zeros(4)
    return [*size, size[0] / size[1], len(bbox), *first.round(5)]


def chainercv_crops(n):
    random.seed(0)
    for _ in range(n):
        img, bbox = np.zeros((1, 120, 160), np.uint8), BBOX
        if random.randrange(2):
            img, placed = transforms.random_expand(img, return_param=True)
            bbox = transforms.translate_bbox(bbox, placed["y_offset"], placed["x_offset"])
        img, window = ssd.random_crop_with_bbox_constraints(img, bbox, return_param=True)
        yield crop_statistics(
            img.shape[1:], transforms.crop_bbox(bbox, window["y_slice"], window["x_slice"], False)
        )


def our_crops(n, crop):
    rng = np.random.default_rng(0)
    for _ in range(n):
        scene = Scene(Sample.of(painted(), BBOX, LABEL))
        RandomExpand().apply(scene, rng)
        crop.apply(scene, rng)
        yield crop_statistics(scene.size, scene.bbox)


def test_crop_statistics_match_chainercvs():
    theirs = list(chainercv_crops(1200))
    assert_same_distribution(list(our_crops(1200, RandomIoUCrop())), theirs)
    with pytest.raises(AssertionError):
        assert_same_distribution(list(our_crops(1200, RandomIoUCrop(min_scale=0.5))), theirs)


def test_colour_statistics_match_chainercvs():
    """ChainerCV recolours and then shrinks; we shrink first."""
    pixels = (Shapes().pixels(1) * [1, 0.7, 0.5]).astype(np.uint8)
    rng = np.random.default_rng(0)
    random.seed(0)

    def statistics(img):
        spread = img.max(axis=0) - img.min(axis=0)
        # A little noise, so that a shift far below one level does not count as a difference.
        return np.array([*img.mean((1, 2)), *img.std((1, 2)), spread.mean()]) + rng.normal(0, 2, 7)

    def ours(distort):
        scene = Scene(Sample.of(pixels, BBOX, LABEL))
        distort.apply(scene, rng)
        return statistics(to_chw(scene.render((60, 60)).image))

    theirs = [
        statistics(transforms.resize(ssd.random_distort(to_chw(pixels)), (60, 60)))
        for _ in range(1200)
    ]
    assert_same_distribution([ours(RandomDistort()) for _ in range(1200)], theirs)
    with pytest.raises(AssertionError):
        assert_same_distribution(
            [ours(RandomDistort(contrast_high=1)) for _ in range(1200)], theirs
        )


def test_use_as_a_chainercv_transform():
    np.random.seed(0)
    firsts = {tuple(RandomFlip()((to_chw(painted()), BBOX, LABEL))[1][0]) for _ in range(20)}
    assert firsts == {(10, 20, 50, 70), (10, 90, 50, 140)}


class Painted(DetectionDataset):
    label_names = ("red", "green")

    def __len__(self):
        return 2

    def record(self, i):
        return Record.of_plain_boxes(i, (120, 160), BBOX, LABEL)

    def pixels(self, i):
        return painted() + np.uint8([0, 0, 255])  # Blue wherever the mask is known.

    def mask(self, i):
        return (painted()[..., :2] // 255 @ [1, 2]).astype(np.int16)


BLACK = (0, 0, 0)
MOVES = [*GEOMETRY, RandomRotate90(), ScaleJitter(fill=BLACK), PadAndCrop(fill=BLACK), Mosaic()]


@given(st.lists(st.sampled_from(MOVES), max_size=3), st.integers(0, 9999))
def test_the_mask_moves_with_the_image(steps, seed):
    sample = Pipeline(Painted(), steps).augmented(0, np.random.default_rng(seed)).render((90, 70))
    red, green, blue = np.moveaxis(sample.image > 127, 2, 0)
    seen = np.where(blue, red + 2 * green, VOID)
    assert sample.class_mask.shape == (90, 70) and (sample.class_mask == seen).mean() > 0.95


def test_flags_stay_with_their_boxes():
    flags = np.array([False, True])
    scene = Scene(Sample(painted(), Instances(BBOX, LABEL, difficult=flags, crowd=~flags)))
    scene.crop(50, 80, 120, 160)
    sample = scene.render((35, 40))
    assert (
        sample.instances.label.tolist(),
        *(flag.tolist() for flag in sample.instances.fields.values()),
    ) == (
        [1],
        [True],
        [False],
    )


def test_augmentations_and_encoders_see_the_iteration():
    seen = []

    class Watch(Augmentation):
        def apply(self, scene, rng):
            seen.append(scene.iteration)

    pipeline = Pipeline(
        Painted(), [Watch(), Mosaic(), lambda e: e], lambda scene, _: scene.iteration
    )
    assert pipeline(0, np.random.default_rng(0), 7) == 7 and seen == [7] * 4
