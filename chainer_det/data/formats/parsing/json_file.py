"""Parses a JSON file into typed structures, with errors that name the place."""

import contextlib
import json
import mmap
from pathlib import Path
from types import UnionType
from typing import TypeVar

import msgspec

from chainer_det.errors import UserError
from chainer_det.files import MEGABYTE, decode, read_bytes

MAX_MEGABYTES = 8000
_LARGE = 20  # Megabytes.

T = TypeVar("T")


def parse_json(path: Path, encoding: str | None, kind: type[T] | UnionType, wording: str) -> T:
    """Parses the file as a `kind`, which messages call `wording`. NaN and Infinity become null."""
    # Copying and decoding a large file takes as long as parsing it, and plain UTF-8 needs neither.
    # Whatever fails here is read again below, which mends it or names the cause.
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if encoding is None and _LARGE < path.stat().st_size / MEGABYTE <= MAX_MEGABYTES:
            with path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return msgspec.json.decode(mapped, type=kind, strict=False)
    content = decode(read_bytes(path, MAX_MEGABYTES), path, encoding).encode()
    try:
        try:
            return msgspec.json.decode(content, type=kind, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Python writes NaN and Infinity, which only its own, slower parser accepts.
            standard = json.dumps(json.loads(content, parse_constant=lambda _: None))
            return msgspec.json.decode(standard, type=kind, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from error
    except ValueError as error:
        cause = str(error).replace("`$.", "`").replace("got `null`", "got `null` or NaN")
        raise UserError(f"{path}: not {wording}: {cause}") from error
    except RecursionError:
        raise UserError(f"{path}: nested far deeper than {wording} would be") from None
