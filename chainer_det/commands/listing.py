"""List the built-in components with their arguments, and the bundled configs."""

import argparse

from chainer_det.errors import UserError, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("slot", nargs="?", help="list only this kind, such as model or extension")
    parser.add_argument("--markdown", action="store_true", help="with descriptions, as in the docs")


def run(args: argparse.Namespace) -> None:
    from chainer_det.config.inheritance import bundled_configs
    from chainer_det.config.reference import as_markdown, signature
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
