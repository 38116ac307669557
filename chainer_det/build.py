"""From a config to a stock Chainer trainer, top to bottom. Every rank runs all of it."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import chainer
from chainercv.links.model import faster_rcnn, fpn, ssd

from chainer_det.config.components import instantiate
from chainer_det.config.paths import expand
from chainer_det.data.loader import Loader, Pipeline, require_divisible
from chainer_det.data.splits import Splits, combine
from chainer_det.errors import UserError
from chainer_det.kernels.plug import use_kernels
from chainer_det.models.batch_norm import share_statistics
from chainer_det.models.faster_rcnn.train_chain import FasterRCNNTrainChain, FPNTrainChain
from chainer_det.models.ssd.train_chain import SSDTrainChain
from chainer_det.models.weights.fitting import assign
from chainer_det.models.weights.npz import arrays_of
from chainer_det.runtime.device import select_device, wants_gpu
from chainer_det.runtime.failure import guard_job
from chainer_det.runtime.streams import seed_global_generators, stream
from chainer_det.runtime.threads import compute_threads
from chainer_det.runtime.world import Communicator, all_gather, create_communicator, on_main
from chainer_det.schema import Config, checked, is_saved_config
from chainer_det.training import resume as resuming
from chainer_det.training.extending import add_extensions
from chainer_det.training.initial_weights import start_from
from chainer_det.training.parameters import Rule, apply_rules, hook_name
from chainer_det.training.run_folder import RunFolder, saved_form
from chainer_det.training.scope import Scope
from chainer_det.training.snapshots import Saved
from chainer_det.training.stopping import Stop
from chainer_det.training.updater import StandardUpdater, compute_loss

Context = dict[str, Any]

SPLITS = ("train", "valid", "test")
_DEFAULT_CHAINS = (
    (ssd.SSD, SSDTrainChain),
    (faster_rcnn.FasterRCNN, FasterRCNNTrainChain),
    (fpn.FasterRCNN, FPNTrainChain),
)

logger = logging.getLogger(__name__)


def build_trainer(
    config: Mapping[str, Any], resume: str | Path | None = None
) -> chainer.training.Trainer:
    """A trainer that is ready to `run()`. `resume` is a snapshot's path, or "latest"."""
    guard_job()
    config = checked(config)
    context = build_world(config)
    comm = context["comm"]
    require_divisible(config["data"]["batch_size"], comm.size)
    kernels = functools.partial(use_kernels, config["kernels"], compute_threads(comm))
    with contextlib.ExitStack() as on_failure, kernels():
        run, saved = open_run(config, resume, comm)
        on_failure.callback(run.release)
        splits = build_data(config, comm)
        for name, findings in splits.findings.items():
            for finding in findings:
                logger.warning(f"data.{name}: {finding}")
        if saved:
            resuming.require_compatible(saved, saved_form(config), splits.label_names)
        trainer = assemble(config, splits, context | {"run": run}, fresh=saved is None)
        if saved:
            resuming.restore(trainer, saved, saved_form(config))
        if not trainer.stop_trigger(trainer):
            on_main(comm, lambda: _start_run(run, config, splits, fresh=saved is None))
        listening = trainer.stop_trigger.request.listening
        trainer.extend(Scope(lambda: _released_after(run), kernels, listening), name="_scope")
        on_failure.pop_all()
    return trainer


def build_world(config: Mapping[str, Any]) -> Context:
    comm = create_communicator(config["communicator"], wants_gpu(config["device"]))
    return {"comm": comm, "device": select_device(config["device"], comm)}


def open_run(
    config: Config, resume: str | Path | None, comm: Communicator
) -> tuple[RunFolder, Saved | None]:
    out = Path(expand(config["out"])) if config.get("out") else None
    if out is None and resume == resuming.LATEST and config.file and is_saved_config(config.file):
        out = config.file.parent
    opened: list[RunFolder] = []

    def open_on_main() -> tuple[Path, Saved | None]:
        run, saved = resuming.open_run(out, Path("runs", config.name), resume)
        opened.append(run)
        return run.path, saved

    path, saved = on_main(comm, open_on_main)
    return opened[0] if opened else RunFolder(path), saved


def build_data(
    config: Mapping[str, Any], comm: Communicator, label_names: Sequence[str] | None = None
) -> Splits:
    data, sources, errors = config["data"], {}, []
    for name in filter(data.get, SPLITS):
        seed_global_generators(stream(config["seed"], f"dataset {name}"))
        try:
            built = instantiate(data[name], {"comm": comm})
        except UserError as error:
            errors.append(error)
            continue
        sources[name] = built if isinstance(data[name], list) else [built]
    if errors:
        raise UserError("\n".join(map(str, errors))) from errors[0]
    splits = combine(sources, data.get("classes"), data.get("rename"), label_names)
    lengths = all_gather(comm, [len(dataset) for dataset in splits.datasets.values()])
    if any(other != lengths[0] for other in lengths):
        raise UserError(f"the ranks see different data: their numbers of images are {lengths}")
    return splits


def assemble(
    config: Config, splits: Splits, context: Context, fresh: bool, download: bool = True
) -> chainer.training.Trainer:
    """Everything between the data and the run folder. Writes no file."""
    comm = context["comm"]
    context = context | class_context(splits.label_names) | {"seed": config["seed"]}
    context |= {name: splits.datasets.get(name) for name in SPLITS}
    model = context["model"] = build_model(config["model"], context)
    chain = context["train_chain"] = build_train_chain(config, context)
    loader = context["iterator"] = build_loader(config, context)
    _shape_lazy_parameters(chain, loader, config["seed"])
    if fresh:
        on_main(comm, lambda: load_initial_weights(config, model, splits.label_names, download))
    if fresh and comm.size > 1:
        assign(chain, on_main(comm, lambda: arrays_of(chain)))
    chain.to_device(context["device"])
    context["optimizer"] = build_optimizer(config, context)
    share_statistics(chain, comm)
    stop = Stop(instantiate(config["stop"], context), comm)
    # A trainer creates its folder, and other ranks than the first may not share its disk.
    out = str(context["run"].path) if comm.rank == 0 else os.devnull
    trainer = chainer.training.Trainer(build_updater(config, context), stop, out)
    add_extensions(trainer, config.get("extensions") or {}, context)
    return trainer


def class_context(label_names: Sequence[str]) -> Context:
    return {"label_names": tuple(label_names), "n_fg_class": len(label_names)}


def build_model(node: Any, context: Context) -> Any:
    """With random weights: `load_initial_weights` follows where they are needed."""
    seed_global_generators(stream(context["seed"], "initial weights"))
    n_classes = context["n_fg_class"]
    if node.built_in and node.get("n_fg_class", n_classes) not in (n_classes, "$n_fg_class"):
        raise UserError(
            f"{node.place}: n_fg_class is {node['n_fg_class']}, but the data has {n_classes} "
            "classes; leave it out"
        )
    model = instantiate(node, context, **({"pretrained": None} if node.built_in else {}))
    if not isinstance(model, chainer.Link):
        raise UserError(f"{node.place}: must build a chainer.Link, not a {type(model).__name__}")
    if hasattr(model, "use_preset"):
        model.use_preset("evaluate")
    return model


def build_train_chain(config: Config, context: Context) -> chainer.Link:
    model = context["model"]
    if config.get("train_chain"):
        chain = instantiate(config["train_chain"], context)
        held = set(map(id, chain.params())) if isinstance(chain, chainer.Link) else set()
        if not held >= set(map(id, model.params())):
            raise UserError(
                f"{config.where('train_chain')}: must be a chainer.Chain that takes `$model` and "
                "registers it within init_scope()"
            )
        return chain
    for family, chain_type in _DEFAULT_CHAINS:
        if isinstance(model, family):
            return chain_type(model, comm=context["comm"])
    raise UserError(
        f"{config.where('model')}: {type(model).__name__} is not an SSD or a Faster R-CNN, "
        "so the config needs a `train_chain` that computes its loss"
    )


def build_loader(config: Config, context: Context) -> Loader:
    data, comm = config["data"], context["comm"]
    encoder = getattr(context["train_chain"], "encoder", None)
    pipeline = Pipeline(
        context["train"],
        instantiate(data.get("augment") or [], context),
        encoder if hasattr(encoder, "input_size") else None,
    )
    return Loader(
        pipeline, data["batch_size"], config["seed"], data["workers"], comm.rank, comm.size
    )


def load_initial_weights(
    config: Config, model: Any, label_names: Sequence[str], download: bool
) -> None:
    """`weights` takes the place of a built-in model's `pretrained`."""
    key = "weights" if config.get("weights") else "model"
    source = config["model"].get("pretrained") if config["model"].built_in else None
    try:
        if key == "weights":
            start_from(Path(config["weights"]), model, label_names)
        elif source and download:
            model.load_pretrained(source, label_names)
        elif source:
            model.check_pretrained(source)
    except UserError as error:
        raise UserError(f"{config.where(key)}: {error}") from error


def build_optimizer(config: Config, context: Context) -> Any:
    optimizer = instantiate(config["optimizer"], context)
    optimizer.setup(context["train_chain"])
    for number, hook in enumerate(instantiate(config.get("hooks") or [], context)):
        optimizer.add_hook(hook, hook_name(hook, number))
    rules = {
        str(config.where("parameters", name)): Rule(**instantiate(rule, context))
        for name, rule in (config.get("parameters") or {}).items()
    }
    apply_rules(optimizer, context["model"], rules)
    return optimizer


def build_updater(config: Config, context: Context) -> Any:
    if config.get("updater"):
        return instantiate(config["updater"], context)
    wired = ("iterator", "optimizer", "device", "comm", "seed")
    return StandardUpdater(**{name: context[name] for name in wired})


def _shape_lazy_parameters(chain: chainer.Link, loader: Loader, seed: int) -> None:
    """Weights can be loaded, checked and shared only once every parameter has its shape."""
    if any(param.array is None for param in chain.params()):
        batch = loader.batch_after(0)
        converter = getattr(chain, "converter", chainer.dataset.concat_examples)
        seed_global_generators(stream(seed, "lazy weights"))
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            compute_loss(chain, converter, batch, chain.device)


def _start_run(run: RunFolder, config: Config, splits: Splits, fresh: bool) -> None:
    if fresh:
        run.set_results_aside()
    category_ids = getattr(splits.datasets["train"], "category_ids", {})
    run.describe(config, config.name, splits.label_names, category_ids)


@contextlib.contextmanager
def _released_after(run: RunFolder) -> Iterator[None]:
    try:
        yield
    finally:
        run.release()
