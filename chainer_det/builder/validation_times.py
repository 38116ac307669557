"""Chooses when to validate, for an extension whose trigger is `auto`."""

import math

from chainer_det.builder.update import n_accumulated
from chainer_det.config.checker import check
from chainer_det.config.tree import copied
from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.tiles import tiles_from
from chainer_det.models.auto import AUTO
from chainer_det.registry import SLOTS, family_named
from chainer_det.schema import Config
from chainer_det.training.timing.triggers import Trigger

# Times are counted in pixels and not measured, so that a run's log and best weights repeat.
_FIRST_PIXELS = 200 * 4 * 256**2  # A ResNet-18 trains on these in about 80 s on one core.
_PREDICTION_COST = 1 / 3  # Of training on the same pixels.
_SPACING = 20  # In validations' lengths. With the first and the last, they stay under a tenth.
_MOST_VALIDATIONS = 8


def settle_validation(config: Config, n_samples: int, valid: Dataset | None) -> Config:
    """Return the config with a trigger that fires early, and then as often as that is cheap."""
    names = [
        n for n, node in (config.get("extensions") or {}).items() if node.get("trigger") == AUTO
    ]
    if not names:
        return config
    config, family = copied(config), family_named(config["model"]["type"])
    side = family.input_side(config["model"]) if family else 256
    batch_size = config["data"]["batch_size"] * n_accumulated(config)
    step_pixels = batch_size * min(config["model"].get("window") or side, side) ** 2
    n_views = len(valid or ())
    if (tiles := tiles_from(config.get("tiles"))) and isinstance(valid, DetectionDataset):
        n_views += sum(len(tiles.windows(valid.record(i).size)) for i in range(len(valid)))
    cost = _PREDICTION_COST * n_views * side**2 / step_pixels
    match config["stop"]:
        case [amount, "iteration" | "epoch" as unit]:
            length = amount * (n_samples / batch_size if unit == "epoch" else 1)
        case _:
            length = 0
    first = min(math.ceil(_FIRST_PIXELS / step_pixels), 200)
    period = math.ceil(max(_SPACING * cost, length / _MOST_VALIDATIONS, first))
    trigger = {"type": "IntervalTrigger", "period": period, "unit": "iteration", "first": first}
    for name in names:
        node = config["extensions"][name]
        node["trigger"] = check(trigger, Trigger, SLOTS, node.place.child(node, "trigger"))
    return config
