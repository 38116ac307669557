import numpy as np
import pytest
from chainercv.utils import assert_is_bbox_dataset

from chainer_det.data import CSV, Shapes
from chainer_det.data.splits import combine
from chainer_det.errors import UserError
from tests.support import blank_image, write


def dataset(name, *classes):
    """One image, whose size makes its bytes its own."""
    blank_image(f"{name}.png", 100 + ord(name))
    return CSV(write(f"{name}.csv", "".join(f"{name}.png,1,1,9,9,{c}\n" for c in classes)))


def names(splits, split, i=0):
    return [splits.label_names[label] for label in splits.datasets[split][i][2]]


def test_classes_are_matched_by_name():
    train = [dataset("a", "dog", "cat"), dataset("b", "bird", "Dog")]
    splits = combine({"train": train, "valid": [dataset("c", "DOG", "bird")]})
    assert splits.label_names == ("cat", "dog", "bird")
    assert names(splits, "train", 1) == ["bird", "dog"] and names(splits, "valid") == [
        "dog",
        "bird",
    ]
    assert "'DOG' into 'dog'" in str(*splits.problems["valid"])


def test_keep_rename_and_merge():
    sources = {
        "train": [dataset("a", "cat", "dog", "wolf", "car")],
        "valid": [dataset("b", "wolf", "bus")],
    }
    splits = combine(sources, classes=["dog", "cat"], rename={"Wolf": "dog"})
    assert splits.label_names == ("dog", "cat")
    assert names(splits, "train") == ["cat", "dog", "dog"] and names(splits, "valid") == ["dog"]
    splits = combine(sources, rename={"car": None, "bus": None})
    assert (
        names(splits, "train") == ["cat", "dog", "wolf"]
        and len(splits.datasets["valid"].record(0).label) == 1
    )


@pytest.mark.parametrize(
    ("valid", "options", "message"),
    [
        ("horses", {}, "data.valid: the class 'horses' is unknown to training; did you mean horse"),
        ("horse", {"classes": ["hrose"]}, "data.classes: .*'hrose'; did you mean horse"),
        ("horse", {"rename": {"hors": "pony"}}, "data.rename: .*did you mean horse"),
    ],
)
def test_unknown_names(valid, options, message):
    with pytest.raises(UserError, match=message):
        combine(
            {"train": [dataset("a", "horse", "cow")], "valid": [dataset("b", valid)]}, **options
        )


class Own(list):
    label_names = ("b", "a")


def test_a_chainercv_style_dataset():
    img = np.zeros((3, 20, 30), "f")
    own = Own(
        [
            (
                img,
                [[-5, 0, 9, 9], [1, 1, 1, 5], [2, 2, 8, 8]],
                [1, 0, 0],
                np.array([False, False, True]),
            )
        ]
    )
    splits = combine({"train": [dataset("a", "a", "b")], "valid": [own]})
    valid = splits.datasets["valid"]
    assert valid[0][1].tolist() == [[0, 0, 9, 9]] and names(splits, "valid") == ["a"]
    assert (
        valid.record(0).difficult.tolist() == [False, True] and len(splits.problems["valid"]) == 2
    )
    with pytest.raises(UserError, match=r"Own\[1\]: labels run from 0 to 1"):
        combine({"train": [Own([own[0], (img, [[0, 0, 5, 5]], [2])])]})
    with pytest.raises(UserError, match="from 0 to 255"):
        combine({"train": [Own([(img - 120, [[0, 0, 5, 5]], [0])])]})
    with pytest.raises(UserError, match="has no `label_names`"):
        combine({"train": [list(own)]})


def test_shapes():
    train = Shapes(length=20)
    assert_is_bbox_dataset(train, 5)
    assert (train[3][0] == Shapes()[3][0]).all() and (train[3][0] != Shapes("valid")[3][0]).any()
