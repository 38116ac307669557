"""A field that the package has never heard of goes from a reader to a writer, with no edit."""

import json
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from chainer_det.data.annotated import AnnotatedImages
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.augment.geometry import RandomFlip
from chainer_det.data.augment.mixing import MixUp
from chainer_det.data.augment.scene import Scene
from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.loading.pipeline import Pipeline
from chainer_det.data.tiles import Tiles
from chainer_det.data.views import Joined
from chainer_det.inference.sinks.detections_file import result_rows
from chainer_det.models.decoding import select_detections
from chainer_det.models.tiled import TiledPredictor
from chainer_det.registry import AUGMENTATIONS
from chainer_det.structures.affine import corners_of
from chainer_det.structures.corners import Corners
from chainer_det.structures.instances import Field, Instances
from chainer_det.structures.keypoints import Keypoints
from chainer_det.structures.outlines import Outlines
from chainer_det.structures.samples import Prediction, Record, Sample
from chainer_det.tasks.boxes import Boxes


@dataclass(frozen=True, eq=False)
class Tips(Field):
    points: np.ndarray  # (R, 2).

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return Tips(self.points[index])

    @classmethod
    def concat(cls, parts):
        return Tips(np.concatenate([part.points for part in parts]))

    def blank(self, n):
        return Tips(np.full((n, 2), np.nan))

    def transformed(self, affine):
        return Tips(affine.points(self.points))

    def tolist(self):
        return self.points[:, ::-1].tolist()


# Two black boxes on grey, as x, y, x, y. Each has a white spot off its centre, which is its tip.
BOXES, TIPS = [(10, 10, 70, 60), (90, 50, 150, 110)], np.array([(24, 26), (94, 110)])
SIZE = (120, 160)
# `YOLOTransform` is left out, since it calls a class of the user's.
BUILT_IN = [name for name, entry in AUGMENTATIONS.items() if isinstance(entry.target, type)]


class Spotted(AnnotatedImages):
    """Gives its numbers as shares of the image, beside an empty box that cleaning drops."""

    def __init__(self):
        pixels, gathered = np.full((*SIZE, 3), 120, np.uint8), AnnotationList()
        image = gathered.add_image(Path("a.png").absolute(), 0, "spots")
        gathered.add_box(image, (0.5, 0.5, 0.5, 0.5), "a", 0)
        for box, (y, x), name in zip(BOXES, TIPS, "ab"):
            pixels[box[1] : box[3], box[0] : box[2]] = 0
            pixels[y - 8 : y + 8, x - 8 : x + 8] = 255
            gathered.add_box(image, np.divide(box, SIZE[::-1] * 2), name, 0)
        Image.fromarray(pixels).save("a.png")
        annotations = gathered.finish()
        annotations.normalized = True
        annotations.fields["tips"] = Tips(np.vstack([[0, 0], TIPS / SIZE]))
        annotations.fields["serial"] = np.array([99, 10, 11])
        super().__init__(annotations)


def check(instances, image, brightness):
    assert (instances.fields["serial"] == 11 - instances.label).all()
    tips = instances.fields["tips"].points
    for (y, x), box in zip(tips.astype(int), instances.bbox):
        if (box[:2] + 2 <= (y, x)).all() and ((y, x) < box[2:] - 2).all():  # It is not cut off.
            assert image[y, x].max() >= brightness
            yield y, x


@pytest.mark.parametrize("name", BUILT_IN)
def test_it_passes_through_a_reader_and_each_augmentation(name):
    step, n_seen = AUGMENTATIONS[name].target(), 0
    pipeline = Pipeline(Joined([Spotted()], ["b", "a"]), [RandomFlip(y_random=True), step])
    for seed in range(8):
        sample = pipeline.augmented(0, np.random.default_rng(seed)).render((200, 240))
        brightness = 80 if isinstance(step, MixUp) or "Distort" in name else 170
        n_seen += len(list(check(sample.instances, sample.image, brightness)))
    assert n_seen >= 4


@given(st.lists(st.sampled_from(BUILT_IN), max_size=3), st.integers(0, 9999))
def test_the_geometric_fields_follow_the_class_mask_through_any_augmentations(names, seed):
    steps = [AUGMENTATIONS[name].target() for name in names if name != "MixUp"]
    pipeline = Pipeline(Triangle(), steps, tiles=Tiles(100) if seed % 2 else None)
    sample = pipeline.augmented(0, np.random.default_rng(seed)).render((150, 200))
    fields, painted = sample.instances.fields, sample.class_mask == 1
    near = cv2.dilate(painted.view(np.uint8), np.ones((17, 17))) > 0
    for row, box in enumerate(sample.instances.bbox):
        covered = np.zeros(sample.size, bool)
        fields["outlines"].patch(row, sample.size).paint(covered, True)
        assert not (covered & ~near).any()
        corners = fields["corners"].bounds()[row]
        assert (corners[:2] <= box[:2] + 0.01).all() and (corners[2:] >= box[2:] - 0.01).all()
        if fields["keypoints"].visibility[row, 0]:
            y, x = fields["keypoints"].points[row, 0].clip(0, (149, 199)).astype(int)
            assert near[y, x]


class Triangle(DetectionDataset):
    label_names, has_masks = ("a",), True
    POLYGON = np.array([[20.0, 30], [20, 130], [100, 30]])

    def __len__(self):
        return 1

    def record(self, i):
        bbox = np.float32([[20, 30, 100, 130]])
        fields = {
            "outlines": Outlines.of([[self.POLYGON[:, ::-1].ravel().tolist()]]),
            "corners": Corners(corners_of(bbox)),
            "keypoints": Keypoints(np.float32([[[30, 40]]]), np.int8([[2]]), ("a",), (0,)),
        }
        return Record.of(None, i, SIZE, Instances(bbox, np.int32([0]), **fields))

    def pixels(self, i):
        return np.zeros((*SIZE, 3), np.uint8)

    def mask(self, i):
        mask = np.zeros(SIZE, np.uint8)
        return cv2.fillPoly(mask, [np.int32(self.POLYGON[:, ::-1])], 1).astype(np.int16)


@pytest.mark.parametrize("mirrored", [None, (1, 0)])
def test_keypoints_are_flipped_only_if_their_pairs_are_known(mirrored):
    points = Keypoints(np.float32([[[5, 2], [5, 6]]]), np.int8([[2, 1]]), ("1", "2"), mirrored)
    instances, seen = Instances(np.float32([[0, 0, 9, 9]]), np.int32([0]), keypoints=points), set()
    for seed in range(9):
        scene = Scene(Sample(np.zeros((10, 20, 3), np.uint8), instances))
        RandomFlip().apply(scene, np.random.default_rng(seed))
        seen.add(tuple(*scene.instances.fields["keypoints"].tolist()))
    assert seen == {(2, 5, 2, 6, 5, 1), *([(14, 5, 1, 18, 5, 2)] if mirrored else [])}


class SpotFinder:
    """Proposes each white spot twice. Only the surer proposal has the right tip."""

    def detect(self, images):
        return [Prediction(self.find(np.uint8(image[..., 0] == 255))) for image in images]

    def find(self, plane):
        _, _, stats, centres = cv2.connectedComponentsWithStats(plane)
        x, y, width, height, area = stats[1:].T
        bbox, tips = np.float32([y, x, y + height, x + width]).T, centres[1:, ::-1] + 0.5
        return select_detections(
            np.vstack([bbox, bbox]),
            np.float32([0.6, 0.9]).repeat(len(bbox))[:, None],
            score_thresh=0.1,
            nms_thresh=0.5,
            tips=Tips(np.vstack([0 * tips, tips])),
            n_pixels=np.concatenate([0 * area, area]),
        )


def test_it_passes_through_suppression_tiles_and_a_writer():
    (found,) = TiledPredictor(SpotFinder(), Tiles(64, 24)).detect([Spotted().pixels(0)])
    rows = json.loads(json.dumps(result_rows(0, "a.png", [Boxes()], found, ["spot"], {})))
    assert sorted((row["tips"], row["n_pixels"]) for row in rows) == [
        ([26, 24], 256),
        ([110, 94], 256),
    ]
