"""Finds the file or folder that a path in a config means."""

import os
import re
from pathlib import Path

from chainer_det.errors import UserError


def expand(text: str) -> str:
    """Replace `~` and `${NAME}`."""

    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise UserError(f"the environment variable {match[1]} is not set")
        return os.environ[match[1]]

    return os.path.expanduser(re.sub(r"\$\{(\w+)\}", variable, text))


def candidates(text: str, beside: Path | None) -> list[Path]:
    folders = [beside, Path.cwd()] if beside else [Path.cwd()]
    return list(dict.fromkeys(folder / text for folder in folders))


def locate(text: str, beside: Path | None) -> Path | None:
    """Return the absolute path of `text`: beside its YAML file, or in the working directory."""
    for path in candidates(text, beside):
        if os.path.exists(path):
            return path.resolve() if ".." in path.parts else path
    return None
