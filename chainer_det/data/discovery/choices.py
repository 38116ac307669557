"""Asks the user to choose if a path can be read in several ways, or labels would be left out.

The error lists the overrides for each choice.
"""

import contextlib
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from chainer_det.config.yaml_text import dump_inline
from chainer_det.data.discovery.completing import joined, nodes_for
from chainer_det.data.discovery.folders import Export
from chainer_det.data.discovery.inventory import AnyNode, Inventory, Unread
from chainer_det.data.discovery.yolo_layouts import is_class_list
from chainer_det.data.formats.yolo_description import Description
from chainer_det.errors import UserError, listing

MAX_CHOICES_SHOWN = 10

Overrides = Mapping[str, list[AnyNode] | None]  # By dotted key.


class Choice(NamedTuple):
    export: Export
    purpose: str = ""  # Says what becomes of the labelled images, if the choices differ in that.


class Accounts:
    """Compares the labelled images under a path with those that a reading of it uses.

    `nodes_of` gives all nodes that count as used with an export, with the user's options. With
    `split`, only the files that belong to that split count as left out.
    """

    def __init__(
        self, path: Path, nodes_of: Callable[[Export], list[AnyNode]], split: str | None = None
    ) -> None:
        self._nodes_of, self._split = nodes_of, split
        # Any other file says exactly which images it means.
        root = path if path.is_dir() else Description(path).folder if is_class_list(path) else None
        self._inventory = Inventory(root) if root else None

    def unread(self, export: Export) -> dict[str, Unread]:
        """Returns the files that `export` leaves out, or none if its reader has a fault to tell."""
        with contextlib.suppress(UserError):
            found = self._inventory.unread_by(self._nodes_of(export)) if self._inventory else {}
            return {file: u for file, u in found.items() if self._split in (None, u.split)}
        return {}

    def shortfall(self, export: Export) -> str | None:
        """Returns the rest of a sentence about the path, if the export leaves images out."""
        if not (unread := self.unread(export)) or not self._inventory:
            return None
        n_left = _count(unread)
        n_all = n_left + len(self._inventory.images_of(self._nodes_of(export)))
        seen = map(self._inventory.as_seen, unread)
        files = listing((file.removeprefix(f"{self._inventory.root}/") for file in seen), 3)
        return (
            f"has {n_all} labelled images, and {n_left} of them would be left out. "
            f"Their labels are in {files}"
        )

    def choices(self, exports: list[Export], may_validate: bool = False) -> list[Choice]:
        """Offers each export. If all leave images out, one that is completed comes first."""
        exports, rest = exports[:MAX_CHOICES_SHOWN], exports[MAX_CHOICES_SHOWN:]
        unread = list(map(self.unread, exports))
        if not any(unread) or not self._inventory:
            return list(map(Choice, [*exports, *rest]))
        completed = []
        if all(unread):
            export, files = min(zip(exports, unread), key=lambda pair: _count(pair[1]))
            added = nodes_for(files, export, self._inventory)
            if self._split is None and len(export) == 1 and not may_validate:
                added = {split: [n for nodes in added.values() for n in nodes] for split in export}
            if added:
                completed.append(joined(export, added, self._inventory))
        choices = [Choice(e, _purpose(self.unread(e))) for e in completed]
        if may_validate and completed and len(exports) == 1 and self._can_validate(export, added):
            choices.append(Choice({**export, "valid": added["train"]}, "To validate on them:"))
        return [*choices, *map(Choice, exports, map(_purpose, unread)), *map(Choice, rest)]

    def _can_validate(self, export: Export, added: Export) -> bool:
        assert self._inventory
        if added.keys() != {"train"} or export["valid"][0]["type"] != "Holdout":
            return False
        with contextlib.suppress(UserError):
            used = self._inventory.images_of(self._nodes_of(export))
            return "train" in export and used.isdisjoint(self._inventory.images_of(added["train"]))
        return False


def question(
    problem: str, choices: list[Choice], overrides_for: Callable[[Export], Overrides]
) -> UserError:
    """Returns an error that states `problem`, and has a line of overrides for each choice."""
    lines = [f"{problem}. Choose one of these, as overrides or in the config:"]
    for export, purpose in choices[:MAX_CHOICES_SHOWN]:
        overrides = (
            f"{key}={dump_inline(nodes[0] if len(nodes) == 1 else nodes) if nodes else 'null'}"
            for key, nodes in overrides_for(export).items()
        )
        lines += filter(None, [purpose, f"  {shlex.join(overrides)}"])
    if len(choices) > MAX_CHOICES_SHOWN:
        lines.append(f"  ... and {len(choices) - MAX_CHOICES_SHOWN} more")
    return UserError("\n".join(lines))


def _count(unread: Mapping[str, Unread]) -> int:
    return len(set[str]().union(*(file.images for file in unread.values())))


def _purpose(unread: Mapping[str, Unread]) -> str:
    return (
        f"To leave out {_count(unread)} labelled images:"
        if unread
        else "To use all labelled images:"
    )
