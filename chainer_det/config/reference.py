"""Describes built-in components as a config would write them."""

import inspect
import json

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
