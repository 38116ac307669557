"""Whatever a release offered is still there, with the same defaults."""

import json
import re
from pathlib import Path

import pytest

from tests.release import surface

FILES = sorted(Path(__file__).parent.glob("fixtures/*/surface.jsonl"))

# CHANGELOG.md gives the upgrade step for each of these.
CHANGED = re.compile(r"/version is gone|commands/predict/--threshold/default: 0.5 became None")


def breaks(released, current, where):
    if not isinstance(released, dict) or not isinstance(current, dict):
        return [] if released == current else [f"{where}: {released!r} became {current!r}"]
    found = []
    for key, value in released.items():
        if key not in current:
            found.append(f"{where}/{key} is gone")
        elif value != surface.REQUIRED:  # A required argument may gain a default.
            found += breaks(value, current[key], f"{where}/{key}")
    for key in current.keys() - released.keys():
        value = current[key]
        if (value.get("default") if isinstance(value, dict) else value) == surface.REQUIRED:
            found.append(f"{where}/{key} is new and required")
    return found


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.parent.name)
def test_nothing_released_has_changed(file):
    current, problems = surface.describe(), []
    for group, name, released in map(json.loads, file.read_text().splitlines()):
        now = current[group].get(name)
        problems += breaks(released, now, f"{group}/{name}")
        if group == "python" and now:
            # Callers may pass by position. The readers' shared options go by keyword only.
            by_position = [key for key, value in released.items() if value != "Ellipsis"]
            assert list(now)[: len(by_position)] == by_position, name
    assert not [problem for problem in problems if not CHANGED.search(problem)]


@pytest.mark.parametrize("current", [{"a": 2}, {}, {"a": 1, "b": surface.REQUIRED}, None])
def test_a_break_is_noticed(current):
    assert FILES and breaks({"a": 1}, current, "x")
    assert not breaks({"a": 1}, {"a": 1, "b": 2}, "x")
