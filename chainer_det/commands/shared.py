"""Arguments and output that several commands have in common."""

import argparse
import json
import unicodedata
from collections.abc import Sequence
from typing import Any


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a bundled config's name")
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as optimizer.lr=2e-3"
    )


def add_legacy_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    flags = parser.add_argument_group("flags of older trainers")
    flags.add_argument("--gpus", metavar="ID", nargs="+", type=int, help="-1 is the CPU")
    flags.add_argument("--gpu", action="store_true", help="a GPU for each rank")
    flags.add_argument("--communicator", metavar="NAME", help="ChainerMN's")
    return flags


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--weights", default="last", help="last (the default), best, or a file")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON on standard output")


def print_json(args: argparse.Namespace, value: Any) -> None:
    print(json.dumps(value, indent=2), file=args.stdout)


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    """The first column to the left, the others to the right."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells)]
    lines = []
    for first, *rest in cells:
        padded = [" " * (width - _width(cell)) + cell for cell, width in zip(rest, widths[1:])]
        lines.append(indent + "  ".join([first + " " * (widths[0] - _width(first)), *padded]))
    return "\n".join(lines)


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)
