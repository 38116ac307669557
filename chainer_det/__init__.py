"""Train object detectors on Chainer from a YAML file.

The entry points load on first use, so importing the package imports neither Chainer nor Numba.
"""

import importlib
from typing import TYPE_CHECKING, Any

from chainer_det.errors import unsupported_system

if TYPE_CHECKING:
    from chainer_det.builder.trainer import build_trainer
    from chainer_det.inference.counting import LineCounter, ZoneCounter
    from chainer_det.inference.loading import load_detector
    from chainer_det.inference.tracking import Tracker
    from chainer_det.interface import check, evaluate, export, train
    from chainer_det.schema import load_config

__version__ = "0.2.0"
__all__ = [
    "LineCounter",
    "Tracker",
    "ZoneCounter",
    "build_trainer",
    "check",
    "evaluate",
    "export",
    "load_config",
    "load_detector",
    "train",
]

_HOMES = {
    "LineCounter": "chainer_det.inference.counting",
    "Tracker": "chainer_det.inference.tracking",
    "ZoneCounter": "chainer_det.inference.counting",
    "build_trainer": "chainer_det.builder.trainer",
    "check": "chainer_det.interface",
    "evaluate": "chainer_det.interface",
    "export": "chainer_det.interface",
    "train": "chainer_det.interface",
    "load_config": "chainer_det.schema",
    "load_detector": "chainer_det.inference.loading",
}


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__", "data"])


def __getattr__(name: str) -> Any:
    if (name in _HOMES or name == "data") and (problem := unsupported_system()):
        raise ImportError(problem)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name == "data":
        return importlib.import_module("chainer_det.data")
    raise AttributeError(f"module 'chainer_det' has no attribute {name!r}")
