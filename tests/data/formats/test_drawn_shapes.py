"""LabelMe and CVAT: the boxes around what people drew."""

import base64
import json
import math
from pathlib import Path

import chainer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.data import CVAT, LabelMe
from chainer_det.errors import UserError
from tests.support import blank_image, write

coordinate = st.integers(300, 700).map(lambda n: n / 10)
point = st.tuples(coordinate, coordinate)


def boxes(dataset, i=0):
    record = dataset.record(i)
    return [
        (dataset.label_names[label], pytest.approx(box[[1, 0, 3, 2]].tolist(), abs=0.01))
        for label, box in zip(record.label, record.bbox)
    ]


def problems(dataset):
    return {problem.kind: problem.count for problem in dataset.verify()}


def shape(kind, points, label="cat", **more):
    return {"label": label, "points": points, "shape_type": kind, **more}


def labelme(shapes, name="a", image="a.png", **more):
    content = {"version": "5.5.0", "flags": {}, "shapes": shapes, "imagePath": image}
    content |= {"imageData": None, "imageHeight": 100, "imageWidth": 120, **more}
    write(f"set/{name}.json", json.dumps(content))


def cvat(shapes, more=""):
    blank_image("images/a.png", 120, 100)
    image = f'<image id="0" name="a.png" width="120" height="100">\n{shapes}</image>'
    return write("a.xml", f"<annotations><version>1.1</version>\n{image}{more}</annotations>")


def enclosing(points):
    return [*np.min(points, axis=0), *np.max(points, axis=0)]


def turned(offsets, centre, degrees):
    return [
        (z.real + centre[0], z.imag + centre[1])
        for z in np.array(offsets) * np.exp(1j * math.radians(degrees))
    ]


@given(st.lists(point, min_size=3, max_size=6, unique_by=(lambda p: p[0], lambda p: p[1])))
def test_polygons_and_rectangles_in_any_order(points):
    blank_image("set/a.png", 120, 100)
    labelme([shape("polygon", points), shape("rectangle", points[:2], "dog")])
    expected = [("cat", enclosing(points)), ("dog", enclosing(points[:2]))]
    assert boxes(LabelMe("set")) == expected
    (x1, y1), (x2, y2) = points[:2]
    polygon = f'<polygon label="cat" points="{";".join(f"{x},{y}" for x, y in points)}"/>'
    box = f'<box label="dog" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>'
    assert boxes(CVAT(cvat(polygon + box))) == expected


@given(point, st.integers(1, 20), st.integers(1, 20), st.integers(0, 359))
def test_round_and_rotated_shapes_against_their_outlines(centre, rx, ry, degrees):
    (x, y), angles = centre, np.linspace(0, 2 * np.pi, 2000)
    ellipse = f'<ellipse label="e" cx="{x}" cy="{y}" rx="{rx}" ry="{ry}" rotation="{degrees}"/>'
    corners = f'xtl="{x - rx}" ytl="{y - ry}" xbr="{x + rx}" ybr="{y + ry}"'
    dataset = CVAT(cvat(f'{ellipse}<box label="b" {corners} rotation="{degrees}"/>'))
    outline = rx * np.cos(angles) + 1j * ry * np.sin(angles)
    rectangle = [a * rx + 1j * b * ry for a in (-1, 1) for b in (-1, 1)]
    assert boxes(dataset) == [
        ("e", enclosing(turned(outline, centre, degrees))),
        ("b", enclosing(turned(rectangle, centre, degrees))),
    ]
    blank_image("set/a.png", 120, 100)
    labelme([shape("circle", [centre, *turned([rx], centre, degrees)])])
    assert boxes(LabelMe("set")) == [("cat", [x - rx, y - rx, x + rx, y + rx])]


def test_labelme_joins_groups_and_counts_what_it_leaves_out():
    for name in "ab":
        blank_image(f"set/{name}.png", 120, 100)
    write("set/notes.json", '{"author": "me"}')
    labelme(
        [
            shape("polygon", [[1, 2], [9, 2], [9, 8]], group_id=0),
            shape(None, [[20, 20], [30, 20], [30, 40]], group_id=0),
            shape("rectangle", [[5, 5], [9, 9]], group_id=0, flags={"difficult": True}),
            shape("point", [[3, 3]]),
            shape("polygon", [[3, 3], [4, 4]]),
            shape("rectangle", [[3, 3], [9, 9]], "__ignore__"),
        ]
    )
    dataset = LabelMe("set")
    assert boxes(dataset) == [("cat", [1, 2, 30, 40]), ("cat", [5, 5, 9, 9])]
    assert dataset.record(0).difficult.tolist() == [False, True]
    assert problems(dataset) == {
        "shapes of the type point left out": 1,
        "unfinished shapes left out": 1,
        "shapes labelled __ignore__ left out": 1,
        "groups of shapes joined into one box": 1,
        "boxes marked difficult, which only `use_difficult` trains on": 1,
        "JSON files that are not LabelMe's left out": 1,
        "images without a JSON file left out": 1,
    }


def test_labelme_finds_moved_renamed_and_embedded_images(monkeypatch):
    monkeypatch.setattr(chainer.dataset.download, "_dataset_root", str(Path("cache").absolute()))
    files = ("photos/a.png", "set/b.png", "set/c.png", "moved/d.png", "e.png")
    for file in files:
        blank_image(file, 120, 100)
    box = [shape("rectangle", [[1, 1], [9, 9]])]
    labelme(box, "a", "..\\photos\\a.png")
    labelme(box, "b", "c.png")  # Renamed, with its image.
    labelme(box, "c", "C:\\Users\\me\\c.png")
    labelme([], "d", "../gone/d.png")
    labelme(box, "e", "e.png", imageData=base64.b64encode(Path("e.png").read_bytes()).decode())
    dataset = LabelMe("set", "moved")
    found = [Path(dataset.record(i).file) for i in range(5)]
    assert found[:4] == [Path(file).absolute() for file in files[:4]]
    assert found[4].name == "e.png" and found[4].read_bytes() == Path("e.png").read_bytes()
    assert not Path("set/e.png").exists()


@pytest.mark.parametrize(
    ("shapes", "more", "message"),
    [
        (
            [shape("rectangle", [[1, 1], [9]])],
            {},
            r"a.json: not a LabelMe file.*shapes\[0\].points",
        ),
        ([shape("rectangle", [[1, 1], [9, 9]], " ")], {}, r"a.json: shapes\[0\]: .* no label"),
        ([shape("polygon", [[1, 1], ["nan", 5], [9, 9]])], {}, "not a finite number"),
        (None, {}, "a.json: has no `shapes`"),
        ([], {"imageData": "abcde"}, "a.json: `imageData` is not base64"),
    ],
)
def test_labelme_names_what_is_wrong(shapes, more, message):
    labelme(shapes, **more)
    with pytest.raises(UserError, match=message):
        LabelMe("set")


def test_cvat_masks_flags_subsets_and_other_shapes():
    blank_image("images/Test/a.png", 50, 40)
    crowd = '<attribute name="is_crowd">true</attribute>'
    file = cvat(
        f'<mask label="m" rle="0, 12" left="2" top="3" width="4" height="3">{crowd}</mask>'
        '<polyline label="p" points="1,1;5,5"/><tag label="day"/>'
        '<box label="m" outside="1" xtl="1" ytl="1" xbr="5" ybr="5"/>',
        '<image id="0" name="a.png" subset="Test" width="50" height="40"/>',
    )
    dataset = CVAT(file)
    assert boxes(dataset) == [("m", [2, 3, 6, 6])] and dataset.record(0).crowd.all()
    left_out = {f"shapes of the type {t} left out": 1 for t in ("polyline", "tag")}
    assert problems(dataset) == left_out | {"crowd regions, which are not trained on": 1}
    part = CVAT(file, subset="Test")
    assert len(part) == 1 and part.record(0).file.endswith("Test/a.png")
    with pytest.raises(UserError, match="no subset 'test'; did you mean Test"):
        CVAT(file, subset="test")


@pytest.mark.parametrize(
    ("shapes", "more", "message"),
    [
        ("", '<track id="0" label="car"/>', 'a.xml:3: has tracks, so it is "CVAT for video"'),
        ('<box label="b" xtl="1" ytl="1" xbr="5"/>', "", "a.xml:3: ybr must be a number"),
        ('<polygon label="b" points="1,5,2,5;3,4"/>', "", "a.xml:3: points must be x,y"),
        ("", '<image name="a.png"/>', "a.png, as line 2 does"),
    ],
)
def test_cvat_names_what_is_wrong(shapes, more, message):
    with pytest.raises(UserError, match=message):
        CVAT(cvat(shapes, more))
