"""Fitting a single value to the type that an argument asks for."""

import math
import re
from typing import Any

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
    """The value does not have the shape of this type at all."""


def fits_as_it_is(value: Any, kind: Any) -> bool:
    return type(value) is kind or (kind is float and type(value) is int)


def convert(value: Any, kind: type, typed_as: str | None) -> Any:
    """`value` as a `kind`. `typed_as` is its spelling in the file, if it stood there unquoted."""
    if typed_as is not None and not _is_reading_of(value, typed_as):
        typed_as = None  # The program has changed the value since.
    if isinstance(value, float) and math.isnan(value):
        raise Mismatch
    if fits_as_it_is(value, kind) or (kind is float and isinstance(value, float)):
        return float(value) if isinstance(value, float) else value
    if kind is str and typed_as not in (None, "", "~", "null"):
        return typed_as
    if kind is bool and isinstance(value, str) and value.lower() in TRUTH_WORDS:
        return TRUTH_WORDS[value.lower()]
    if kind in (int, float) and typed_as and re.fullmatch(r"0[0-9]{1,30}", typed_as):
        return int(typed_as)
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    raise Mismatch


def _is_reading_of(value: Any, text: str) -> bool:
    reading = read_scalar(text)
    return type(reading) is type(value) and reading == value
