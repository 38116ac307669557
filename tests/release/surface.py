"""Lists all that users can depend on: flags, config keys, components, recipes and functions."""

import argparse
import dataclasses
import inspect
import json

import chainer_det
import chainer_det.data
from chainer_det import commands, schema
from chainer_det.config.components import parameters_of
from chainer_det.config.inheritance import bundled_configs
from chainer_det.registry import SLOTS

REQUIRED = "<required>"
DATASET_MEMBERS = ("__len__", "__getitem__", "record", "pixels", "load", "usable_boxes", "verify")


def default_of(parameter):
    value = parameter.default
    if value is parameter.empty:
        return REQUIRED
    return json.loads(json.dumps(value, default=lambda v: getattr(v, "__name__", str(v))))


def arguments_of(target):
    named = ((name, p) for name, p in parameters_of(target).items() if p.kind != p.VAR_KEYWORD)
    return {name: default_of(parameter) for name, parameter in named}


def flags_of(command):
    parser = argparse.ArgumentParser(add_help=False)
    command.add_arguments(parser)
    return {
        "/".join(action.option_strings) or action.dest: {
            "default": REQUIRED if action.required else action.default,
            "nargs": action.nargs,
            "choices": dict.fromkeys(action.choices or (), True),
        }
        for action in parser._actions
    }


def describe():
    public = {name: getattr(chainer_det, name) for name in chainer_det.__all__}
    public |= {f"data.{name}": getattr(chainer_det.data, name) for name in chainer_det.data.__all__}
    key_groups = (schema.Keys, schema.DataKeys, schema.GPUSettings, schema.Rule, schema.Search)
    return {
        "commands": {name: flags_of(command) for name, command in commands._COMMANDS.items()},
        "keys": {group.__name__: arguments_of(group) for group in key_groups},
        "components": {
            f"{slot_name}/{name}": arguments_of(entry.target)
            | {f"{alias} (alias)": argument for alias, argument in entry.aliases.items()}
            for slot_name, slot in SLOTS.items()
            for name, entry in slot.entries.items()
        },
        "slots": {
            name: dict.fromkeys([*(f"${key}" for key in slot.context), *slot.builder_keys], True)
            for name, slot in SLOTS.items()
        },
        "recipes": dict.fromkeys(bundled_configs(), True),
        "python": {name: arguments_of(target) for name, target in public.items()},
        "members": {
            "Record": {field.name: True for field in dataclasses.fields(chainer_det.data.Record)},
            "dataset": {
                name: inspect.isfunction(getattr(chainer_det.data.VOC, name, None))
                for name in DATASET_MEMBERS
            },
        },
    }
