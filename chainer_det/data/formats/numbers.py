"""Numbers and flags as annotation files spell them."""

import math
import re

from chainer_det.errors import UserError

_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_FLAGS = {
    **dict.fromkeys(("", "0", "0.0", "false", "no", "unspecified", "none"), False),
    **dict.fromkeys(("1", "1.0", "true", "yes"), True),
}


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip()))


def number(text: str, where: str, what: str, decimal_comma: bool = False) -> float:
    """A comma is a decimal mark, unless it could separate thousands and nothing says otherwise."""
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


def image_side(text: str, where: str, what: str) -> int:
    """A width or height; 0 if the file does not say."""
    value = number(text, where, what) if text.strip() else 0
    if not 0 <= value < 1 << 31:
        raise UserError(f"{where}: {what} cannot be {text.strip()}")
    return round(value)


def flag(text: str, where: str, what: str) -> bool:
    value = _FLAGS.get(text.strip().lower())
    if value is None:
        raise UserError(f"{where}: {what} must be 0 or 1, got {text.strip()[:40]!r}")
    return value
