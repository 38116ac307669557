import pytest

from chainer_det.reports.advice import advise

KINDS = ("class", "location", "both", "duplicate", "background", "miss")


def scores(ap50=0.8, costs=None, sizes=None, classes=None, **changes):
    """Sizes and classes are given as their number of boxes, their AP50 and maybe their side."""

    def rows(named):
        keys = ("boxes", "ap50", "box_side")
        return {name: {"box_side": 60} | dict(zip(keys, row)) for name, row in named.items()}

    return {
        "ap50": ap50,
        "ap50_all": ap50,
        "best_f1": {"f1": 0.5},
        "errors": {kind: {"ap50": (costs or {}).get(kind, 0)} for kind in KINDS},
        "sizes": rows(sizes or {"small": (50, ap50), "large": (50, ap50)}),
        "classes": rows(classes or {"cat": (100, ap50)}),
        "n_label_errors": 0,
    } | changes


@pytest.mark.parametrize(
    ("given", "split", "expected"),
    [
        (scores(), "valid", ["No kind of error"]),
        (scores(None), "valid", ["no boxes to score"]),
        (scores(0, best_f1=None), "valid", ["Nothing was detected"]),
        (scores(0.2, n_label_errors=9), "valid", ["Score --split train"]),
        (scores(0.2), "train", ["train longer first"]),
        (scores(costs={"miss": 0.019, "both": None}), "valid", ["No kind of error"]),
        (scores(costs={"miss": 0.1, "class": 0.04}), "valid", ["never found cost 0.10"]),
        (scores(costs={"miss": 0.07, "class": 0.06, "location": 0.1}), "valid", ["Loose boxes cost", "never found"]),
        (scores(sizes={"small": (20, 0.5), "large": (20, 0.9)}), "valid", ["0.50, against 0.90 for large"]),
        (scores(sizes={"small": (19, 0.1), "large": (99, 0.9)}), "valid", ["No kind of error"]),
        (scores(classes={"a": (30, 0.5), "b": (30, 0.2), "c": (3, 0), "d": (0, None)}), "valid", ["of b (0.20), a (0.50):", "scores of c are"]),
        (scores(classes={"a": (30, 0.9), "b": (30, 0.2, 11), "c": (30, 0.3)}), "valid", ["b (0.20, 11 pixels) lags the rest, and the objects are small", "examples of c (0.30):"]),
        (scores(n_label_errors=1), "train", ["1 confident detection has"]),
        (scores(n_label_errors=2), "test", ["then those of --split train"]),
    ],
)  # fmt: skip
def test_each_sentence_follows_from_its_figure(given, split, expected):
    for sentence, part in zip(advise(given, split), expected, strict=True):
        assert part in sentence
