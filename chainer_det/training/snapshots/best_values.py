"""Forgets the best score so far when a resumed run measures it in another way."""

import hashlib
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sized
from typing import Protocol, runtime_checkable

from chainer.training import Trainer

from chainer_det.config.components import Component, parameters_of
from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.splits import SPLITS, Splits
from chainer_det.runs.folder import JSONObject
from chainer_det.training.access import extension_entries
from chainer_det.training.timing.triggers import BestValue

_NOT_ABOUT_SCORES = ("valid_batch_size", "trigger")

logger = logging.getLogger(__name__)


@runtime_checkable
class Watcher(Protocol):
    """An extension or a trigger that keeps the best value of a reported key."""

    best: BestValue

    def forget(self) -> None: ...


def watchers_of(trainer: Trainer) -> Iterator[Watcher]:
    entries = extension_entries(trainer).values()
    parts = (part for entry in entries for part in (entry.extension, entry.trigger))
    for part in (trainer.stop_trigger, *parts):
        while not isinstance(part, Watcher) and hasattr(part, "trigger"):
            part = part.trigger
        if isinstance(part, Watcher):
            yield part


def digests_of_scored_data(config: JSONObject, splits: Splits) -> dict[str, str]:
    nodes = (config.get("extensions") or {}).values()
    scored = {"valid", *map(_split_of, nodes)}
    return {name: digest_of(data) for name, data in splits.datasets.items() if name in scored}


def forget_outdated(
    trainer: Trainer, old: JSONObject, new: JSONObject, nodes: Mapping[str, Component]
) -> None:
    """Reset each best score whose evaluator or data has changed.

    `old` and `new` are the `experiment` of the snapshot and of this run.
    """
    notices = []
    for watcher in watchers_of(trainer):
        best = watcher.best
        source = best.key.partition("/")[0]
        if best.replaced_key:
            notices.append(f"The best {best.replaced_key} gives way to the best {best.key}.")
        elif source != "main" and not math.isnan(best.value):
            if _evaluator_changed(source, old, new, nodes.get(source)):
                cause = f"extensions.{source}"
            elif _data_changed(split := _split_of(nodes.get(source, {})), old, new):
                cause = f"data.{split}"
            else:
                continue
            notices.append(
                f"{cause} has changed, so the best {best.key} so far ({best.value:.4g}) no longer "
                "counts: the best weights and early stopping start afresh."
            )
            watcher.forget()
    for notice in dict.fromkeys(notices):
        logger.warning(notice)


def _split_of(node: Mapping[str, object]) -> str:
    return next((name for name in SPLITS if node.get("dataset") == f"${name}"), "valid")


def digest_of(dataset: Sized) -> str:
    """Hash the images' names and boxes, but not their folder, which may move."""
    if not isinstance(dataset, DetectionDataset):
        return f"{len(dataset)} examples"
    digests = []
    for record in map(dataset.record, range(len(dataset))):
        digest = hashlib.sha256(os.fsencode(os.path.basename(record.name)))
        for column in (record.bbox, record.label, record.difficult, record.crowd):
            digest.update(column.astype("<f4").tobytes())
        digests.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _evaluator_changed(name: str, old: JSONObject, new: JSONObject, node: Component | None) -> bool:
    if node is None:
        return False
    defaults = {key: p.default for key, p in parameters_of(node.entry.target).items()}
    defaults["dataset"] = "$valid"
    ignored = {*node.slot.builder_keys, *_NOT_ABOUT_SCORES}
    before, after = ((e["config"].get("extensions") or {}).get(name) or {} for e in (old, new))
    return any(
        before.get(key, defaults.get(key)) != after.get(key, defaults.get(key))
        for key in {*before, *after} - ignored
    )


def _data_changed(split: str, old: JSONObject, new: JSONObject) -> bool:
    old_data, new_data = old["config"]["data"], new["config"]["data"]
    if old["scored_data"] is None:
        return old_data.get("rename") != new_data.get("rename") or _differs_in_old_keys(
            old_data.get(split), new_data.get(split)
        )
    digest = new["scored_data"].get(split, "")
    if old["scored_data"].get(split, "") != digest:
        return True
    # Of a dataset without boxes, only the length is known.
    return digest.endswith("examples") and old_data.get(split) != new_data.get(split)


def _differs_in_old_keys(old: object, new: object) -> bool:
    """Compare only the keys that `old` has.

    Later releases add reading rules to a dataset's config, and those are not the user's edits.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        return any(_differs_in_old_keys(value, new.get(key)) for key, value in old.items())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) != len(new) or any(map(_differs_in_old_keys, old, new))
    return old != new
