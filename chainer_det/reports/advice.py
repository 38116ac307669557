"""Writes a few sentences on what to do next. Each gives the figure that it follows from."""

from chainer_det.errors import listing
from chainer_det.tasks.base import Scores

WEAK_AP50 = 0.3
UNTRAINED_AP50 = 0.05  # Below it, differences between classes and sizes are noise.
MIN_COST = 0.02  # A kind of error that costs less AP50 than this is not mentioned.
MIN_BOXES = 20  # A score from fewer boxes is mostly chance.
LAGGING_SHARE = 0.7  # A class or size lags if it scores less than this share of the rest.
SMALL_SIDE = 32  # In pixels, as in COCO's sizes.

_REMEDIES = {
    "class": (
        "Wrong classes cost",
        "See which pairs the confusion matrix mixes up; add examples of those, or merge them "
        "with data.rename.",
    ),
    "location": (
        "Loose boxes cost",
        "Train longer or at a larger model.insize, and check that the labels are drawn tightly.",
    ),
    "both": ("Loose boxes of the wrong class cost", "Train longer, or add images."),
    "duplicate": ("Second boxes on one object cost", "Train longer: the boxes do not agree yet."),
    "background": (
        "False alarms on the background cost",
        "Label those that are real objects, and train on images of what the model mistakes.",
    ),
    "miss": (
        "Objects that were never found cost",
        "Look at the missed objects in the report, and add training images like them.",
    ),
}


def advise(scores: Scores, split: str) -> list[str]:
    """Returns the advice for the scores of boxes on this split."""
    if scores["ap50_all"] is None:
        return ["This data has no boxes to score."]
    if scores["best_f1"] is None:
        return ["Nothing was detected. Train longer, and check that the loss falls."]
    if scores["ap50_all"] < UNTRAINED_AP50:
        return [
            "The model has learnt next to nothing. Train longer, and check that the loss falls."
        ]
    sentences = [
        _on_the_level(scores["ap50_all"], split),
        *_on_errors(scores["errors"]),
        _on_small_objects(scores["sizes"]),
        *_on_classes(scores["classes"], scores["ap50"]),
    ]
    # A weak model is wrong more often than the labels are.
    if scores["ap50_all"] >= WEAK_AP50:
        sentences.append(_on_labels(scores["n_label_errors"], split))
    return [text for text in sentences if text] or ["No kind of error, size or class stands out."]


def _on_the_level(ap50: float, split: str) -> str | None:
    if ap50 >= WEAK_AP50:
        return None
    if split == "train":
        return f"AP50 is only {ap50:.2f} on the training images themselves: train longer first."
    return (
        f"AP50 is only {ap50:.2f}. Score --split train: if that is as low, train longer; "
        "if it is much higher, add images."
    )


def _on_errors(errors: Scores) -> list[str]:
    costs = {kind: error["ap50"] or 0 for kind, error in errors.items()}
    return [
        f"{_REMEDIES[kind][0]} {costs[kind]:.2f} of AP50. {_REMEDIES[kind][1]}"
        for kind in sorted(costs, key=lambda kind: -costs[kind])[:2]
        if costs[kind] >= max(MIN_COST, max(costs.values()) / 2)
    ]


def _on_small_objects(sizes: Scores) -> str | None:
    known = {name: size["ap50"] for name, size in sizes.items() if size["boxes"] >= MIN_BOXES}
    best = max(known, key=lambda name: known[name], default="small")
    if "small" not in known or known["small"] >= LAGGING_SHARE * known[best]:
        return None
    return (
        f"Small objects have an AP50 of {known['small']:.2f}, against {known[best]:.2f} for {best} "
        "ones. Try a larger --insize or --tile; if that helps, train that way."
    )


def _on_classes(classes: Scores, ap50: float) -> list[str]:
    rare = [name for name, own in classes.items() if 0 < own["boxes"] < MIN_BOXES]
    lagging = sorted(
        (own["ap50"], name)
        for name, own in classes.items()
        if own["boxes"] >= MIN_BOXES and own["ap50"] < LAGGING_SHARE * ap50
    )
    sides = [own["box_side"] for own in classes.values() if own["boxes"]]
    small = [
        pair for pair in lagging if classes[pair[1]]["box_side"] < min(SMALL_SIDE, max(sides) / 2)
    ]
    sentences = []
    if small:
        sized = (
            f"{name} ({value:.2f}, {classes[name]['box_side']:.0f} pixels)" for value, name in small
        )
        sentences.append(
            f"The AP50 of {listing(sized, 3)} lags the rest, and the objects are small. Try a "
            "larger --insize or --tile before you add examples."
        )
    if lagging := [pair for pair in lagging if pair not in small]:
        named = listing((f"{name} ({value:.2f})" for value, name in lagging), 3)
        sentences.append(f"Add training examples of {named}: their AP50 lags the rest.")
    if rare:
        sentences.append(
            f"With fewer than {MIN_BOXES} boxes here, the scores of {listing(rare, 3)} are unsure."
        )
    return sentences


def _on_labels(count: int, split: str) -> str | None:
    if not count:
        return None
    found = "1 confident detection has" if count == 1 else f"{count} confident detections have"
    text = f"{found} no label, or one of another class. Check the likely label errors in the report"
    return f"{text}." if split == "train" else f"{text}, then those of --split train."
