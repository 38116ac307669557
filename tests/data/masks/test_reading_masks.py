import json

import numpy as np
import pytest
from chainercv.datasets import voc_semantic_segmentation_label_colors as VOC_COLOURS
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

from chainer_det.data import COCO, CSV, VOC, YOLO, Shapes
from chainer_det.data.augment.geometry import RandomFlip
from chainer_det.data.splits import combine
from chainer_det.errors import UserError
from chainer_det.structures.outlines import Outlines
from tests.support import blank_image, experiment, write

SIZE = (20, 30)


def rectangle(top, left, bottom, right):
    return [left, top, right, top, right, bottom, left, bottom]


def painted(*rectangles):
    mask = np.zeros(SIZE, np.int16)
    for value, top, left, bottom, right in rectangles:
        mask[top:bottom, left:right] = value
    return mask


def reference(polygons):
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, *SIZE))) > 0


def coco(*objects, names=("dog", "cat"), ids=(7, 3), missing=(), **options):
    """Each object is an image's number, a label, a box as x, y, width, height and an outline."""
    for i in {0, 1, 2} - set(missing):
        blank_image(f"images/{i}.png", 30, 20)
    content = {
        "images": [{"id": i, "file_name": f"{i}.png", "height": 20, "width": 30} for i in range(3)],
        "categories": [{"id": id, "name": name} for id, name in zip(ids, names)],
        "annotations": [
            {"image_id": image, "category_id": ids[label], "bbox": box, "segmentation": outline}
            for image, label, box, outline in objects
        ],
    }
    return COCO(write("a.json", json.dumps(content)), "images", **{"masks": True} | options)


def save(path, values, palette=None):
    image = Image.fromarray(np.asarray(values).astype(np.uint8))
    if palette is not None:
        image.putpalette(np.uint8(palette).tobytes())
    image.save(write(path, ""))


def voc(*names):
    blank_image("voc/JPEGImages/a.jpg", 30, 20)
    box = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    objects = "".join(f"<object><name>{name}</name>{box}</object>" for name in names)
    write("voc/Annotations/a.xml", f"<annotation>{objects}</annotation>")


def named(dataset, i=0):
    dataset.verify()
    return np.array([*dataset.mask_names, "void"])[dataset.mask(i)]


@pytest.mark.filterwarnings("ignore:__array__")
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(-5, 35), st.floats(-5, 25)), min_size=3, max_size=7))
def test_polygons_cover_what_pycocotools_says(corners):
    polygons = [np.ravel(corners).round(2).tolist(), rectangle(1, 1, 3, 4)]
    mask = np.zeros(SIZE, bool)
    Outlines.of([polygons]).patch(0, SIZE).paint(mask, True)
    np.testing.assert_array_equal(mask, reference(polygons))


def test_coco_polygons_and_both_kinds_of_run_lengths():
    runs = coco_mask.encode(np.asfortranarray(painted((1, 12, 20, 18, 28)).astype("u1")))
    dataset = coco(
        (0, 1, [4, 4, 2, 2], [rectangle(4, 4, 6, 6)]),  # Listed first, and still on top.
        (0, 0, [2, 2, 10, 8], rectangle(2, 2, 10, 12)),
        (0, 1, [20, 12, 8, 6], {"size": SIZE, "counts": runs["counts"].decode()}),
        (0, 0, [0, 15, 1, 5], {"size": SIZE, "counts": [15, 5, 580]}),
        (0, 0, [20, 0, 4, 3], []),
        (1, 0, [1, 1, 5, 5], None),
    )
    expected = (1, 2, 2, 10, 12), (2, 4, 4, 6, 6), (2, 12, 20, 18, 28), (1, 15, 0, 20, 1)
    np.testing.assert_array_equal(dataset.mask(0), painted(*expected, (-1, 0, 20, 3, 24)))
    assert dataset.mask(1) is None and (dataset[1][3] == -1).all()
    assert not dataset.mask(2).any()
    assert [f.count for f in dataset.verify() if "without a mask" in f.kind] == [1]


def test_masks_follow_skipped_images_and_renamed_classes():
    objects = [(i, i % 2, [i, 0, 5, 5], [rectangle(0, i, 5, i + 5)]) for i in range(3)]
    dataset = coco(*objects, missing=[0], skip_bad_images=True)
    joined = combine({"train": [dataset]}, rename={"dog": None}).datasets["train"]
    assert joined.mask_names == ("background", "cat") and not joined.mask(1).any()
    np.testing.assert_array_equal(joined.sample(0).class_mask, painted((1, 0, 1, 5, 6)))


@pytest.mark.parametrize(
    ("outline", "message"),
    [
        ({"size": [30, 20], "counts": [600]}, r"annotations\[0\].*size is 20x30.*image is 30x20"),
        ({"size": SIZE, "counts": [5, 900]}, r"annotations\[0\].*exceed"),
        ({"size": SIZE, "counts": [5, 9]}, r"annotations\[0\].*fewer pixels"),
        ({"size": SIZE, "counts": "59"}, r"annotations\[0\].*fewer pixels"),
        ([[1, 1, 5, 1, 5, 5, 1]], r"annotations\[0\].*odd number"),
        ([], "no object has a polygon"),
    ],
)
def test_faulty_outlines_are_named_but_only_if_masks_are_on(outline, message):
    with pytest.raises(UserError, match=message):
        coco((0, 0, [1, 1, 5, 5], outline)).verify()
    plain = coco((0, 0, [1, 1, 5, 5], outline), masks=False)
    assert not plain.verify() and len(plain[0]) == 3


@pytest.mark.filterwarnings("ignore:__array__")
def test_yolo_polygons():
    blank_image("train/images/a.png", 30, 20)
    write("train/labels/a.txt", "1 0.1 0.1 0.9 0.2 0.5 0.8\n0 0.9 0.9 0.2 0.2\n")
    write("data.yaml", "train: train/images\nnames: [dog, cat]")
    expected = 2 * reference([[3, 2, 27, 4, 15, 16]]) + painted((-1, 16, 24, 20, 30))
    np.testing.assert_array_equal(YOLO("data.yaml", masks=True).mask(0), expected)


def test_voc_values_follow_the_list_of_voc():
    voc("person", "cat")
    values = painted((15, 0, 0, 2, 2), (8, 2, 2, 4, 4), (255, 4, 4, 6, 6))
    save("voc/SegmentationClass/a.png", values, VOC_COLOURS + ((9, 9, 9),) * 235)
    assert list(named(VOC("voc", masks=True)).diagonal()[:8:2]) == [
        *("person", "cat", "void", "background")
    ]


def test_own_classes_in_a_voc_folder_need_a_list():
    voc("zebra", "ant")
    values = painted((1, 0, 0, 2, 2), (2, 2, 2, 4, 4), (3, 4, 4, 6, 6))
    save("voc/SegmentationClass/a.png", values)
    with pytest.raises(UserError, match="nothing says which class"):
        VOC("voc", masks=True)
    with pytest.raises(UserError, match="starts at the value 0"):
        VOC("voc", masks=True, mask_classes=["zebra", "ant", "sky"])
    wanted = ["zebra", "ant", "sky", "background"]
    given = VOC("voc", masks=True, mask_classes=["background", *wanted[:3]])
    assert list(named(given).diagonal()[:8:2]) == wanted
    write("voc/class_names.txt", "_background_\nzebra\nant\nsky\n")
    assert list(named(VOC("voc", masks=True)).diagonal()[:8:2]) == wanted
    colours = np.uint8([(0, 0, 0), (9, 0, 0), (0, 9, 0), (0, 0, 9)])
    save("voc/SegmentationClass/a.png", colours[values])
    with pytest.raises(UserError, match=r"a\.png: the mask is in colour"):
        VOC("voc", masks=True).verify()
    write("voc/labelmap.txt", "# label:color\nant:0,9,0::\nsky:0,0,9::\nzebra:9,0,0::\n")
    assert list(named(VOC("voc", masks=True)).diagonal()[:8:2]) == wanted


def test_a_guessed_order_of_mask_values_is_reported():
    blank_image("images/a.jpg", 30, 20)
    write("a.csv", "images/a.jpg,0,0,.5,.5,zebra\nimages/a.jpg,.5,.5,1,1,ant\n")
    save("labels/a.png", painted((1, 0, 0, 10, 15), (2, 10, 15, 20, 30)))
    (problem,) = CSV("a.csv", normalized=True, masks="labels").verify()
    assert "mask_classes={1: ant, 2: zebra}" in problem.kind
    named_classes = {1: "zebra", 2: "ant"}
    assert not CSV("a.csv", normalized=True, masks="labels", mask_classes=named_classes).verify()


def test_a_mask_that_changes_after_the_check_is_noticed():
    voc("dog")
    save("voc/SegmentationClass/a.png", painted((1, 0, 0, 2, 2)))
    dataset = VOC("voc", masks=True, mask_classes=["background", "dog"])
    dataset.verify()
    save("voc/SegmentationClass/a.png", painted((1, 2, 2, 4, 4)))
    with pytest.raises(UserError, match=r"a\.png has changed since"):
        dataset.mask(0)


def test_a_folder_of_label_images_and_what_check_says_of_it(cli):
    for name in "ab":
        blank_image(f"images/{name}.jpg", 30, 20)
    write("a.csv", "images/a.jpg,1,1,9,9,cell\nimages/b.jpg,1,1,9,9,cell\n")
    save("labels/a.png", painted((255, 1, 1, 9, 9)))
    with pytest.raises(UserError, match=r"mask_classes=\{255: cell\}"):
        CSV("a.csv", masks="labels").verify()
    node = "{type: CSV, annotations: a.csv, masks: labels, mask_classes: {255: cell}}"
    check = ("check", experiment("multitask"), f"data.train={node}", "data.valid=null")
    report = json.loads(cli(*check, "--json", "--preview", "preview").out)
    pixels = {"background": 536, "cell": 64}
    assert report["train"]["masks"] == {"images": 1, "pixels": pixels, "void_pixels": 0}
    preview = np.asarray(Image.open("preview/000000_raw.png"))
    assert np.ptp(preview[120, 100]) > 50 and np.ptp(preview[300, 400]) == 0
    save("labels/a.png", painted((7, 1, 1, 9, 9)))
    save("labels/b.png", np.zeros((10, 15)))
    printed = cli(*check, status=2).err
    assert "a.png: the mask holds 7" in printed and "b.png: the mask is 15x10" in printed


def test_a_users_fourth_array_is_a_mask_only_where_masks_are_wanted():
    class Own(list):
        label_names = Shapes.label_names

    shapes = Shapes(length=2, size=64, masks=True)
    own = Own(shapes[:])
    assert len(combine({"train": [own]}).datasets["train"][0]) == 3
    own.has_masks = True
    np.testing.assert_array_equal(combine({"train": [own]}).datasets["train"][1][3], shapes.mask(1))
    own[1][3][0, 0] = 255
    with pytest.raises(UserError, match=r"Own\[1\]: the mask holds values from 0 to 255"):
        combine({"train": [own]})


def test_an_augmentation_gives_a_label_pair_back():
    label_map = painted((3, 0, 0, 5, 9)).astype(np.int32)
    np.random.seed(0)
    pairs = [RandomFlip()((np.stack([label_map * 50.0] * 3), label_map)) for _ in range(8)]
    assert all((img[0] == 50 * moved).all() for img, moved in pairs)
    assert {moved[0, 0] for _, moved in pairs} == {0, 3}


def test_the_masks_of_shapes_fill_their_boxes():
    shapes = Shapes(length=5, masks=True)
    for _, bbox, label, mask in shapes[:]:
        assert set(np.unique(mask)) == {0, *(label + 1)}
        points = np.argwhere(mask)
        extent = [*bbox[:, :2].min(axis=0), *bbox[:, 2:].max(axis=0)]
        np.testing.assert_allclose([*points.min(axis=0), *points.max(axis=0) + 1], extent, atol=3)
