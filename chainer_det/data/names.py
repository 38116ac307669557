"""Class names: when two spellings are one class."""

import re
import unicodedata
from collections.abc import Iterable

from chainer_det.data.findings import Findings

MERGED = "class names merged, as they differ only in case or spaces"
# Terminal colours, padding, and spaces without width.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\0\u200b\ufeff]")


def tidy(name: str) -> str:
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", name)).split())


def name_key(name: str) -> str:
    return tidy(name).replace(" ", "").casefold()


def merge_spellings(names: Iterable[str], findings: Findings) -> tuple[list[str], list[int]]:
    """The distinct classes, each in its first spelling, and the position of every name there."""
    positions: dict[str, int] = {}
    distinct: list[str] = []
    mapping = []
    for name in map(tidy, names):
        position = positions.setdefault(name_key(name), len(distinct))
        if position == len(distinct):
            distinct.append(name)
        elif name != distinct[position]:
            findings.add(MERGED, [f"{name!r} into {distinct[position]!r}"])
        mapping.append(position)
    return distinct, mapping
