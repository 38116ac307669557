"""Free rotation moves the pixels, the class mask and the shapes alike."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.data.augment.geometry import RandomRotate
from chainer_det.data.augment.scene import Scene
from chainer_det.structures.affine import corners_of
from chainer_det.structures.corners import Corners
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import VOID, Sample


@given(st.floats(-np.pi, np.pi), st.floats(-np.pi, np.pi))
def test_the_corners_stay_on_their_pixels_and_the_box_stays_tight(first, second):
    image, bbox = np.zeros((100, 140, 3), np.uint8), np.float32([[30, 60, 50, 100], [0, 0, 4, 4]])
    image[30:50, 60:100] = 255
    objects = Instances(bbox, np.int32([0, 1]), corners=Corners(corners_of(bbox)))
    scene = Scene(Sample(image, objects, (image[..., 0] > 0).astype(np.int16)))
    for radians in (first, second):
        scene.rotate(radians, (0, 0, 0))
    sample = scene.render(scene.size)
    weights, places = sample.image[..., 0].ravel(), np.indices(scene.size).reshape(2, -1).T + 0.5
    centre = sample.instances.fields["corners"].points[0].mean(axis=0)
    np.testing.assert_allclose(np.average(places, 0, weights), centre, atol=0.05)
    covered = np.argwhere(sample.class_mask == 1)
    bounds = [*covered.min(axis=0), *covered.max(axis=0) + 1]
    np.testing.assert_allclose(sample.instances.bbox[0], bounds, atol=2)
    if 0.3 < abs(first) < 0.9:  # The image's corners have left it, and others have come in.
        assert len(sample.instances) == 1 and (sample.class_mask == VOID).any()


@pytest.mark.parametrize("n_known", [None, 1, 2])
def test_needs_corners_never_lets_a_box_grow(n_known):
    bbox = np.float32([[20, 20, 30, 40], [30, 25, 36, 33]])
    points = corners_of(bbox)
    points[n_known:] = np.nan
    fields = {"corners": Corners(points)} if n_known else {}
    objects = Instances(bbox, np.int32([0, 1]), **fields)
    scene = Scene(Sample(np.zeros((60, 60, 3), np.uint8), objects))
    rng, unused = np.random.default_rng(0), np.random.default_rng(0)
    RandomRotate(45, needs_corners=True).apply(scene, rng)
    assert np.array_equal(scene.bbox, bbox) == (n_known != 2)
    assert (rng.random() == unused.random()) == (n_known != 2)
