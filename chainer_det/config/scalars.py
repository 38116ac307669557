"""Converts a single value to the type that an argument asks for."""

import math
import re

from chainer_det.config.tree import Scalar
from chainer_det.config.yaml_text import read_scalar

TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    type(None): "null",
}
TRUTH_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


class Mismatch(Exception):
    """The value is of another type, and cannot be converted."""


def has_type(value: object, kind: object) -> bool:
    return type(value) is kind or (kind is float and type(value) is int)


def convert(value: object, kind: type, typed_as: str | None) -> Scalar:
    """Convert `value` to `kind`. `typed_as` is its spelling in the file, if it had no quotes."""
    if typed_as is not None and not _is_parsed_from(value, typed_as):
        typed_as = None  # The program has changed the value since.
    if isinstance(value, float) and math.isnan(value):
        raise Mismatch
    if kind is float and isinstance(value, float):
        return float(value)  # NumPy's float64 becomes Python's.
    if isinstance(value, str | int | None) and has_type(value, kind):
        return value
    if kind is str and typed_as not in (None, "", "~", "null"):
        return typed_as
    if kind is bool and isinstance(value, str) and value.lower() in TRUTH_WORDS:
        return TRUTH_WORDS[value.lower()]
    if kind in (int, float) and typed_as and re.fullmatch(r"0[0-9]{1,30}", typed_as):
        return int(typed_as)
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    raise Mismatch


def _is_parsed_from(value: object, text: str) -> bool:
    parsed = read_scalar(text)
    return type(parsed) is type(value) and parsed == value
