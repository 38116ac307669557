"""Defines the arguments and the output that several commands have in common."""

import argparse
import json
import textwrap
from collections.abc import Sequence


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a YAML file, a run folder, or a bundled config's name"
    )
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as optimizer.lr=2e-3"
    )


def add_legacy_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    flags = parser.add_argument_group("flags of older trainers")
    flags.add_argument("--gpus", metavar="ID", nargs="+", type=int, help="-1 is the CPU")
    flags.add_argument("--gpu", action="store_true", help="a GPU for each rank")
    flags.add_argument(
        "--communicator", metavar="NAME", help="the name of a ChainerMN communicator"
    )
    return flags


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, a config, an export, or detr")
    parser.add_argument(
        "--weights",
        default="last",
        help="last (the default), best, or a file; a config's default is its own `pretrained`",
    )


def add_threshold(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        metavar="SCORE|best",
        type=threshold,
        help="the lowest score (default: the config's, or else the saved best, or else 0.5)",
    )


def threshold(text: str) -> float | str:
    return text if text == "best" else float(text)


def add_insize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--insize",
        metavar="N|HxW",
        type=size,
        help="the network's input size, in place of the one it was trained at",
    )


def add_tile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tile",
        metavar="N",
        type=tile_side,
        help="search in tiles of N pixels, or with 0 in whole images (default: as the run does)",
    )


def size(text: str) -> int | tuple[int, int]:
    """Parse `640`, or a height and a width such as `480x640`."""
    sides = [int(side) for side in text.lower().split("x")]
    if len(sides) > 2 or min(sides) < 32:
        raise argparse.ArgumentTypeError(f"expected N or HEIGHTxWIDTH of 32 or more, got {text}")
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def tile_side(text: str) -> int:
    return 0 if text.lower() in ("off", "none", "null") else int(text)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON on standard output")


def print_json(args: argparse.Namespace, value: object) -> None:
    print(json.dumps(value, indent=2), file=args.stdout)


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    """Format a table, with the first column aligned to the left and the others to the right."""
    from tabulate import tabulate

    if not rows:
        return ""
    cells = [[_cell(value) for value in row] for row in rows]
    alignment = ["left", *["right"] * (len(cells[0]) - 1)]
    # Number parsing is off, since it would turn the class names 1.10 and 007 into 1.1 and 7.
    text = tabulate(cells, tablefmt="plain", colalign=alignment, disable_numparse=True)
    return textwrap.indent(text, indent)


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else str(value)
