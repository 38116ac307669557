"""Turns a user's config into the one that a run saves, by reading its data."""

from dataclasses import dataclass

from chainer_det.builder.auto import settle_auto, settle_validation
from chainer_det.builder.datasets import build_data
from chainer_det.builder.model import stored_start, without_outdated_chain
from chainer_det.builder.recall import guard_for
from chainer_det.builder.task import settle_task
from chainer_det.config.tree import copied
from chainer_det.data.loading.sampling import Sampling
from chainer_det.data.splits import Splits
from chainer_det.runs.migrate import with_old_recipe, with_old_settings
from chainer_det.runs.snapshot_files import Saved
from chainer_det.runs.stored_run import StoredRun
from chainer_det.runtime.world import Communicator, on_main
from chainer_det.schema import Config, checked


@dataclass(frozen=True)
class Resolved:
    config: Config  # It leaves nothing to `auto`, and nothing changes it any more.
    splits: Splits
    sampling: Sampling | None
    start: StoredRun | None = None  # The snapshot or the weights that the run starts from.


def resolve(config: Config, comm: Communicator, saved: Saved | None = None) -> Resolved:
    """Read the data, and choose every `auto` setting.

    Images that the snapshot `saved`, or else the first weights, have trained on are not scored.
    """
    config, resumed = copied(without_outdated_chain(config)), saved.experiment if saved else {}
    if resumed:
        config["data"] = with_old_settings(config["data"], resumed["config"]["data"])
        config = checked(with_old_recipe(config, resumed["config"]))
    stored = on_main(comm, lambda: StoredRun.open(saved.path) if saved else stored_start(config))
    splits = build_data(config, comm, guard=guard_for(config["data"], stored, bool(resumed)))
    config["data"] = splits.settings
    if resumed and not resumed["label_names"]:
        splits.label_names = ()
    config = settle_task(config, splits.datasets["train"])
    earlier = resumed.get("config") or on_main(comm, lambda: stored.config if stored else {})
    config, sampling = settle_auto(config, splits.datasets["train"], earlier, bool(saved))
    n_samples = len(sampling or splits.datasets["train"])
    config = settle_validation(config, n_samples, splits.datasets.get("valid"))
    return Resolved(config, splits, sampling, stored)
