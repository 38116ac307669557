"""Write a config of an older Chainer trainer as a native one."""

import argparse
from pathlib import Path

from chainer_det.commands import shared
from chainer_det.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="OLD", type=Path, help="the old YAML file")
    parser.add_argument("--out", metavar="FILE", type=Path, help="by default, standard output")
    parser.add_argument("--ranks", type=int, default=1, help="how many MPI ranks will train it")
    shared.add_legacy_flags(parser)
    parser.set_defaults(json=True)  # This keeps the prints of users' modules out of the result.


def run(args: argparse.Namespace) -> None:
    from chainer_det.config.inheritance import find_config, load_tree
    from chainer_det.config.legacy import chainercmd
    from chainer_det.config.legacy.reading import Launch
    from chainer_det.config.legacy.translation import dialect_of, translate
    from chainer_det.config.yaml_text import dump
    from chainer_det.outputs import Outputs
    from chainer_det.schema import checked

    file = find_config(args.config)
    old = load_tree(file)
    if (dialect := dialect_of(old)) is None:
        raise UserError(f"{file} has no trainer_extension, stop_trigger or mode: it is not legacy")
    launch = Launch(args.gpus, args.gpu, args.communicator, n_ranks=max(args.ranks, 1))
    tree = translate(old, file, [], launch).tree
    checked(tree)
    del tree["out"]  # The old folder belongs to the old config's runs.
    if dialect is chainercmd:
        for node in tree["extensions"].values():
            if node["type"] == "LogReport":
                del node["filename"]
    text = f"# Converted from {file.name}. data.batch_size counts all ranks.\n{dump(tree)}"
    if args.out:
        outputs, content = Outputs("convert"), text.encode("utf-8", "backslashreplace")
        outputs.claim(args.out)
        outputs.write(args.out, content)
        print(f"Wrote {args.out}.", file=args.stdout)
    else:
        args.stdout.write(text)
