"""Describes built-in components as a config would write them."""

import inspect
import json
from collections.abc import Mapping

from chainer_det.config.components import Entry, Slot, parameters_of


def signature(name: str, entry: Entry, slot: Slot) -> str:
    """`Name(required, optional=default)`, without what the builder wires."""
    keys = {argument: alias for alias, argument in entry.aliases.items() if alias == "lr"}
    shown = []
    for argument, parameter in parameters_of(entry.target).items():
        default, key = parameter.default, keys.get(argument, argument)
        if argument in (*slot.context, *entry.wiring) or inspect.isfunction(default):
            continue
        if default is parameter.empty:
            shown.append(key)
        else:
            text = "..." if default is ... else json.dumps(default).replace('"', "")
            shown.append(f"{key}={text}")
    return f"{name}({', '.join(shown)})"


def as_markdown(slots: Mapping[str, Slot]) -> str:
    """The text of docs/components.md."""
    lines = [
        "# Built-in components",
        "",
        "Written by `chainer-det list --markdown`. An argument without a default is required, and",
        "`...` is in [data.md](data.md). Chainer documents its own optimizers and hooks.",
    ]
    for title, slot in slots.items():
        lines += ["", f"## {title}", "", f"Your own can ask for: `${'`, `$'.join(slot.context)}`."]
        for name, entry in slot.entries.items():
            is_ours = entry.target.__module__.startswith("chainer_det")
            lines += ["", f"- `{signature(name, entry, slot)}`"]
            if is_ours and entry.target.__doc__:
                lines += [
                    f"  {line}".rstrip()
                    for line in ["", *inspect.cleandoc(entry.target.__doc__).split("\n")]
                ]
    return "\n".join(lines)
