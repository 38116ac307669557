"""Checks templates such as `snapshot_iter_{.updater.iteration}`, and finds their files."""

import re
import string
from pathlib import Path
from types import SimpleNamespace


def checked_template(template: str) -> str:
    trainer = SimpleNamespace(updater=SimpleNamespace(iteration=0, epoch=0, epoch_detail=0.0))
    try:
        example = template.format(trainer)
    except (AttributeError, IndexError, KeyError, ValueError) as error:
        raise ValueError(
            f"filename {template!r} cannot be filled in; write {{.updater.iteration}} or "
            "{.updater.epoch}"
        ) from error
    if not example or example[0] == "." or "/" in example:
        raise ValueError(f"filename {template!r} must be a plain name in the run folder")
    return template


def literal(name: str) -> str:
    """Return the template that gives just `name`."""
    return name.replace("{", "{{").replace("}", "}}")


def fields_in(name: str, template: str) -> dict[str, float] | None:
    """Return the numbers that make `template` give `name`, such as `{"iteration": 5}`, or None."""
    pattern, fields = "", []
    for text, field, _, _ in string.Formatter().parse(template):
        pattern += re.escape(text)
        if field is not None:
            pattern += r" *(\d[\d,_]*(?:\.\d+)?)"
            fields.append(field.rpartition(".")[2])
    match = re.fullmatch(pattern, name)
    if match is None:
        return None
    return {field: float(re.sub("[,_]", "", text)) for field, text in zip(fields, match.groups())}


def files_named(folder: Path, template: str) -> list[Path]:
    """Return the existing files that `template` can name. Only its last part may have fields."""
    parent, name = folder / Path(template).parent, Path(template).name
    files = sorted(parent.iterdir()) if parent.is_dir() else []
    return [file for file in files if fields_in(file.name, name) is not None]
