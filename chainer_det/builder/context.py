"""Holds the objects that the builder has made so far, which components can ask for as `$name`."""

import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import chainer
import numpy as np

from chainer_det.config.components import instantiate
from chainer_det.data.dataset import Dataset
from chainer_det.data.loading.loader import Loader
from chainer_det.data.splits import SPLITS
from chainer_det.data.tiles import Tiles
from chainer_det.runs.folder import RunFolder
from chainer_det.runtime import gpu_settings
from chainer_det.runtime.device import select_device, wants_gpu
from chainer_det.runtime.world import Communicator, create_communicator
from chainer_det.tasks.scoring import BATCH_SIZE
from chainer_det.training.update.loss_scaling import LossScale
from chainer_det.training.update.updater import Precision


@dataclass
class Context:
    """The builder fills in the fields from top to bottom."""

    comm: Communicator
    device: chainer.backend.Device
    run: RunFolder = field(default_factory=lambda: RunFolder(Path()))
    started: float = field(default_factory=time.monotonic)
    seed: int = 0
    precision: Precision = "float32"
    loss_scale: LossScale | None = None
    label_names: tuple[str, ...] = ()
    datasets: Mapping[str, Dataset] = field(default_factory=dict)  # By split.
    task: str | None = None
    tiles: Tiles | None = None
    finds_threshold: bool = False
    valid_batch_size: int = BATCH_SIZE
    model: chainer.Link | None = None
    train_chain: chainer.Link | None = None
    iterator: Loader | None = None
    optimizer: chainer.Optimizer | None = None

    @classmethod
    def for_config(cls, config: Mapping[str, Any]) -> "Context":
        """Joins the other ranks, and takes this rank's device."""
        on_gpu = wants_gpu(config["device"])
        if on_gpu:
            gpu_settings.configure(gpu_settings.GPUSettings(**config.get("gpu") or {}))
        comm = create_communicator(config["communicator"], on_gpu)
        return cls(comm, select_device(config["device"], comm))

    @functools.cached_property
    def valid_iterator(self) -> chainer.dataset.Iterator:
        size = self.valid_batch_size
        return chainer.iterators.SerialIterator(self.datasets["valid"], size, False, False)

    def names(self) -> dict[str, object]:
        """Return what each `$name` stands for. A built-in component gets those that it takes."""
        device_id = -1 if self.device.xp is np else self.device.device.id
        always = (
            "comm",
            "device",
            "run",
            "seed",
            "precision",
            "loss_scale",
            "label_names",
            "task",
            "tiles",
        )
        once_built = {
            "model": self.model,
            "train_chain": self.train_chain,
            "predictor": getattr(self.train_chain, "predictor", self.model),
            "iterator": self.iterator,
            "optimizer": self.optimizer,
            "valid_iterator": self.valid_iterator if "valid" in self.datasets else None,
        }
        return {
            **{name: getattr(self, name) for name in always},
            **{split: self.datasets.get(split) for split in SPLITS},
            **{name: value for name, value in once_built.items() if value is not None},
            "n_fg_class": len(self.label_names),
            "valid_batch_size": self.valid_batch_size,
            # Scripts for older Chainers name a device in these ways.
            "device_id": device_id,
            "devices": {"main": device_id},
        }

    def build(self, node: object, **replaced: object) -> Any:
        """Build the objects that a part of a config describes."""
        return instantiate(node, self.names(), **replaced)
