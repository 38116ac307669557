"""Recognises an old config, and translates it."""

import logging
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from chainer_det.config.inheritance import apply_overrides
from chainer_det.config.legacy import chainercmd, yolo_v2
from chainer_det.config.legacy.reading import Launch, OldSection, Translation
from chainer_det.config.tree import Origin, Place, Section
from chainer_det.errors import UserError

_OLD_OPTIMIZER_KEYS = ("method", "name", "args", "hook", "weight_decay", "lr_drop")
_RETIRED_COMMUNICATORS = ("single_node", "hierarchical", "two_dimensional")

logger = logging.getLogger(__name__)


def dialect_of(tree: Section) -> ModuleType | None:
    """Return the module that translates `tree`, or None for a native config."""
    if "trainer_extension" in tree or ("stop_trigger" in tree and "stop" not in tree):
        return chainercmd
    return yolo_v2 if "mode" in tree and "data" not in tree else None


def translate(tree: Section, file: Path, overrides: Iterable[str], launch: Launch) -> Translation:
    """Return the native tree for any dialect. Overrides may name old keys or native ones."""
    dialect = dialect_of(tree)
    if launch.result_dir and not launch.result_dir.is_dir():
        raise UserError(f"--result_dir {launch.result_dir}: no such folder")
    if dialect is None:
        translation, native = Translation(tree), [*_flags_as_overrides(launch), *overrides]
    else:
        own = [text for text in overrides if _names_old_key(text, dialect.KEYS)]
        native = [text for text in overrides if text not in own]
        apply_overrides(tree, own)
        old = OldSection(tree, Place("", Origin(str(file))))
        translation = dialect.translate(old, file, launch)
        old.warn_of_unread()
    if launch.communicator:
        on_cpu = translation.tree.get("device") == "cpu"
        retired = launch.communicator in _RETIRED_COMMUNICATORS
        name = "naive" if on_cpu else "auto" if retired else launch.communicator
        if name != launch.communicator:
            logger.info(f"--communicator {launch.communicator} does not apply here; using {name}.")
        native.insert(0, f"communicator={name}")
    apply_overrides(translation.tree, native)
    return translation


def _names_old_key(override: str, keys: tuple[str, ...]) -> bool:
    first, _, rest = override.partition("=")[0].strip().partition(".")
    return first in keys and (first != "optimizer" or rest.startswith(_OLD_OPTIMIZER_KEYS))


def _flags_as_overrides(launch: Launch) -> list[str]:
    gpus = launch.gpus or ([0] if launch.gpu else [])
    if len(gpus) > 1:
        raise UserError(
            f"--gpus: for {len(gpus)} GPUs, start with `mpiexec -n {len(gpus)}` instead"
        )
    overrides = [f"device={id if id >= 0 else 'cpu'}" for id in gpus]
    if launch.result_dir:
        folder = str(launch.result_dir).replace("'", "''")
        overrides.append(f"out='{folder}'")
    return overrides
