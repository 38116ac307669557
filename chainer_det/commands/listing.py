"""List the built-in components with their arguments, and the bundled configs."""

import argparse
import inspect
import json
from collections.abc import Mapping

from chainer_det.config.components import Entry, Slot, parameters_of
from chainer_det.errors import UserError, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("slot", nargs="?", help="list only this kind, such as model or extension")
    parser.add_argument("--markdown", action="store_true", help="with descriptions, as in the docs")


def run(args: argparse.Namespace) -> None:
    from chainer_det.config.inheritance import bundled_configs
    from chainer_det.registry import SLOTS

    if args.markdown:
        print(as_markdown(SLOTS))
        return
    sections = {
        name: [signature(key, entry, slot) for key, entry in slot.entries.items()]
        for name, slot in SLOTS.items()
    }
    sections["config"] = list(bundled_configs())
    wanted = args.slot and args.slot.removesuffix("s")
    if wanted and wanted not in sections:
        raise UserError(f"there is no kind {args.slot}{suggest(args.slot, sections)}")
    for name, lines in sections.items():
        if wanted in (None, name):
            print("\n  ".join([f"{name}:", *lines]))


def signature(name: str, entry: Entry, slot: Slot) -> str:
    """Return `Name(required, optional=default)`, without what the builder fills in."""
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
    """Return the text of docs/components.md."""
    lines = [
        "# Built-in components",
        "",
        "`chainer-det list --markdown` writes this page. An argument with no default is required,",
        "and [data.md](data.md) explains `...`. Chainer documents its own optimizers and hooks.",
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
