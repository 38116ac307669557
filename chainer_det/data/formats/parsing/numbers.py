"""Parses numbers and flags as annotation files spell them."""

import math
import re

from chainer_det.errors import UserError

_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
NO_VALUE = ("", "nan", "na", "n/a", "null", "none")
# The names of a box's flags, as `plain_name` gives them.
DIFFICULT_NAMES = ("difficult", "isdifficult", "ignore", "ignored", "isignore", "isignored")
CROWD_NAMES = ("iscrowd", "crowd", "isgroupof", "groupof", "crowded")
_FLAGS = {
    **dict.fromkeys((*NO_VALUE, "0", "0.0", "-1", "false", "no", "n", "unspecified"), False),
    **dict.fromkeys(("1", "1.0", "true", "yes", "y"), True),
}


def plain_name(heading: str) -> str:
    """Removes case, spaces, punctuation and the unit of pixels from a heading."""
    return re.sub(r"[\W_]", "", re.sub(r"\((px|pixels?)\)", "", heading.casefold()))


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip()))


def number(text: str, where: str, what: str, decimal_comma: bool = False) -> float:
    """Parses a number. A comma that could separate thousands needs `decimal_comma`."""
    text = text.strip().replace("\u2212", "-")
    if not decimal_comma and _GROUPED.fullmatch(text):
        raise UserError(
            f"{where}: {what} is {text}, where the comma may mark decimals or thousands; "
            "write it with a decimal point and no separator"
        )
    value = float(text.replace(",", ".")) if is_number(text) else math.nan
    if not math.isfinite(value):
        raise UserError(f"{where}: {what} must be a number, got {text[:40]!r}")
    return value


def optional_number(value: object) -> float:
    """Returns the number in a field that need not hold one, or else 0."""
    if isinstance(value, str) and is_number(value):
        value = float(value.replace(",", "."))
    return float(value) if isinstance(value, (int, float)) and abs(value) < 1e300 else 0


def number_list(text: str, where: str, what: str) -> list[float]:
    """Parses the numbers in one cell, such as `[8, 6, 32, 24]` or `8 6 32 24`."""
    inner = text.strip().strip("[]() ")
    if inner.lower() in NO_VALUE:
        return []
    return [number(part, where, what) for part in re.split(r"\s*[,;]\s*|\s+", inner)]


def image_side(text: str, where: str, what: str) -> int:
    """Returns a width or height; 0 if the file does not say."""
    value = number(text, where, what) if text.strip().lower() not in NO_VALUE else 0
    if not 0 <= value < 1 << 31:
        raise UserError(f"{where}: {what} cannot be {text.strip()}")
    return round(value)


def flag(text: str, where: str, what: str) -> bool:
    value = _FLAGS.get(text.strip().lower())
    if value is None:
        raise UserError(f"{where}: {what} must be 0 or 1, got {text.strip()[:40]!r}")
    return value
