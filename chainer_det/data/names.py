"""Decides when two spellings of a name are one class."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Literal

from chainer_det.data.validation.problems import Problems

ClassKey = Callable[[str], str]  # Names with the same key are one class.

Placeholders = Literal["drop", "keep"]

# Tools list these among the classes, and they name no kind of object.
PLACEHOLDERS = ("_background_", "__background__", "__ignore__")
MERGED = "class names merged, as they differ only in case or spaces"
# Terminal colours, padding, and spaces without width.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\0\u200b\ufeff]")


def tidy(name: str) -> str:
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", name)).split())


def name_key(name: str) -> str:
    return tidy(name).replace(" ", "").casefold()


def key_keeping_apart(*lists: Iterable[str]) -> ClassKey:
    """Like `name_key`, except that spellings which stand in one list are different classes.

    A further spelling, which is in no list, goes with the first of them.
    """
    apart: dict[str, list[str]] = {}
    for names in lists:
        spellings: dict[str, list[str]] = {}
        for name in dict.fromkeys(map(tidy, names)):
            spellings.setdefault(name_key(name), []).append(name)
        for folded, group in spellings.items():
            if len(group) > 1:
                apart.setdefault(folded, []).extend(group)

    def key(name: str) -> str:
        group = apart.get(name_key(name))
        if group is None:
            return name_key(name)
        return tidy(name) if tidy(name) in group else group[0]

    return key if apart else name_key


def merge_spellings(
    names: Iterable[str], problems: Problems, key: ClassKey = name_key
) -> tuple[list[str], list[int]]:
    """Returns each distinct class in its first spelling, and every name's position among them."""
    positions: dict[str, int] = {}
    distinct: list[str] = []
    mapping = []
    for name in map(tidy, names):
        position = positions.setdefault(key(name), len(distinct))
        if position == len(distinct):
            distinct.append(name)
        elif name != distinct[position]:
            problems.add(MERGED, [f"{name!r} into {distinct[position]!r}"])
        mapping.append(position)
    return distinct, mapping
