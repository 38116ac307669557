"""Translates the YAML of chainercmd and chainer-pspnet."""

import glob
import itertools
import logging
import time
from pathlib import Path

from chainer_det.config.legacy.reading import (
    Launch,
    Located,
    OldSection,
    Translation,
    free_name,
    refuse_several_gpus,
)
from chainer_det.config.tree import Section
from chainer_det.errors import UserError

KEYS = (
    "stop_trigger",
    "max_workspace_size",
    "dataset",
    "model",
    "loss",
    "optimizer",
    "updater_creator",
    "trainer_extension",
)
# The keys of these extensions mean the same in a native config.
_PLAIN_EXTENSIONS = {
    "observe_lr": ("trigger",),
    "PlotReport": ("y_keys", "x_key", "file_name", "filename", "marker", "grid", "trigger"),
    "PrintReport": ("entries", "trigger"),
    "ProgressBar": ("update_interval", "trigger"),
    "snapshot": ("filename", "trigger"),
    "dump_graph": ("root_name", "out_name"),
}
_STOCK_UPDATERS = ("StandardUpdater", "ParallelUpdater", "MultiprocessParallelUpdater")

logger = logging.getLogger(__name__)


def translate(old: OldSection, file: Path, launch: Launch) -> Translation:
    gpus = [id for id in launch.gpus or () if id >= 0]
    if len(gpus) > 1 and launch.n_ranks == 1:
        refuse_several_gpus("--gpus", file, gpus, " --gpu")
    out = launch.result_dir or _result_folder(file.stem, launch.latest)
    number = next(n for n in itertools.count() if not (out / _copy_name(file, n)).exists())
    dataset, model = old.require_child("dataset"), old.require_child("model")
    loss = old.child("loss")
    train, valid = dataset.require_child("train"), dataset.require_child("valid")
    optimizer, has_loss = old.require_child("optimizer"), loss.get("name") is not None
    loss.present("module", "file", "args")

    batch_size = train.require_count("batchsize")
    data = dataset.node(
        train=train.component(**train.arguments()),
        valid=valid.component(**valid.arguments()),
        as_is=True,
        batch_size=Located(batch_size.value * launch.n_ranks, batch_size.origin),
        valid_batch_size=valid.require_count("batchsize"),
    )
    tree = old.node(
        stop=old.require("stop_trigger"),
        out=str(out),
        device=gpus[0] if gpus else 0 if launch.gpu else "cpu",
        model=Located(_model(model, launch), model.place.origin),
        train_chain=Located(
            loss.component("$model", **loss.arguments()) if has_loss else old.node(type="OwnLoss"),
            loss.place.origin,
        ),
        data=Located(data, dataset.place.origin),
        optimizer=optimizer.as_optimizer("method"),
        **_optional_keys(old, optimizer),
        extensions=old.node(**_extensions(old, optimizer, f"log_{number}", launch)),
    )
    sources = [("", model), ("", loss)] if has_loss else [("", model)]
    sources += [("train_", train), ("valid_", valid)]
    copies = {
        f"{prefix}{path.name}": path for prefix, part in sources if (path := part.source_file())
    }
    return Translation(tree, {_copy_name(file, number): file, **copies})


def _result_folder(stem: str, latest: bool) -> Path:
    # chainercmd wrote to `result`, and chainer-pspnet to `results`.
    only_singular = Path("result").is_dir() and not Path("results").is_dir()
    parent = Path("result" if only_singular else "results")
    earlier = sorted(parent.glob(f"{glob.escape(stem)}_????-??-??_??-??-??_*")) if latest else []
    names = (parent / f"{stem}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{n}" for n in itertools.count())
    return earlier[-1] if earlier else next(path for path in names if not path.exists())


def _copy_name(file: Path, number: int) -> str:
    return f"{file.stem}_{number}{file.suffix}"


def _model(model: OldSection, launch: Launch) -> Section:
    arguments = model.arguments()
    under_mpi = launch.n_ranks > 1 or launch.gpu or launch.communicator
    if "comm" in arguments and (under_mpi or arguments["comm"].value is not None):
        arguments["comm"] = Located("$comm", arguments["comm"].origin)
    if launch.result_dir and model.get("module"):
        copy = launch.result_dir / f"{str(model.get('module')).rpartition('.')[2]}.py"
        source = copy.is_file() and model.source_file()
        # An unchanged model is imported from its original folder, where its own imports work.
        if source and source.read_bytes() != copy.read_bytes():
            logger.info(f"The model comes from its saved copy, {copy}.")
            model.values["module"], model.values["file"] = None, str(copy)
    return model.component(**arguments)


def _optional_keys(old: OldSection, optimizer: OldSection) -> dict[str, object]:
    keys: dict[str, object] = {}
    if optimizer.get("weight_decay"):
        keys["hooks"] = [optimizer.node(type="WeightDecay", rate=optimizer.at("weight_decay"))]
    if old.get("max_workspace_size"):
        size = old.require_count("max_workspace_size")
        keys["gpu"] = old.node(workspace_mb=Located(size.value / (1 << 20), size.origin))
    creator = old.child("updater_creator")
    if creator.values:
        arguments = creator.arguments()
        is_stock = str(creator.get("module")).startswith("chainer.training")
        if is_stock and creator.get("name") in _STOCK_UPDATERS and not arguments:
            return keys
        if creator.takes("devices"):
            node = creator.component("$iterator", "$optimizer", devices="$devices", **arguments)
        else:
            node = creator.component("$iterator", "$optimizer", device="$device_id", **arguments)
        keys["updater"] = Located(node, creator.place.origin)
    return keys


def _extensions(
    old: OldSection, optimizer: OldSection, log_name: str, launch: Launch
) -> dict[str, Located]:
    nodes = _schedules(optimizer, old.at("stop_trigger"))
    listed = old.get("trainer_extension")
    if not isinstance(listed, list):
        raise UserError(f"{old.place}: `trainer_extension` must be there, and be a list")
    for index, item in enumerate(listed):
        place = old.where("trainer_extension").child(listed, index)
        entry = OldSection({item: None} if isinstance(item, str) else item, place)
        for kind in entry.values:
            if (node := _extension(kind, entry, old, log_name, launch)) is not None:
                name = entry.values[kind]["prefix"] if kind == "Evaluator" else kind
                nodes[free_name(str(name), nodes)] = Located(node, place.origin)
    return nodes


def _schedules(optimizer: OldSection, stop: Located) -> dict[str, Located]:
    drops = optimizer.present("lr_drop_ratio", "lr_drop_triggers")
    if optimizer.get("lr_drop_poly_power") is not None:
        power = optimizer.at("lr_drop_poly_power")
        curve = optimizer.node(type="PolynomialShift", power=power, until=stop)
        return {"lr_decay": Located(curve, power.origin)}
    if len(drops) < 2:
        for key in drops:
            logger.warning(f"{optimizer.where(key)}: ignored; a drop needs ratio and triggers")
        return {}
    when = optimizer.child("lr_drop_triggers")
    trigger = when.node(
        type="ManualScheduleTrigger", points=when.require("points"), unit=when.require("unit")
    )
    drop = optimizer.node(type="ExponentialShift", rate=drops["lr_drop_ratio"], trigger=trigger)
    return {"lr_drop": Located(drop, when.place.origin)}


def _extension(
    kind: str, entry: OldSection, old: OldSection, log_name: str, launch: Launch
) -> Section | None:
    if kind not in (*_PLAIN_EXTENSIONS, "LogReport", "ParameterStatistics", "Evaluator", "custom"):
        logger.warning(f"{entry.where(kind)}: unknown extension, and ignored")
        return None
    body = old.adopt(entry.get(kind), entry.where(kind))
    if kind == "LogReport":
        return body.node(type=kind, filename=log_name, **body.present("trigger"))
    if kind == "ParameterStatistics":
        links = [str(link).strip() for link in body.get("links", []) if str(link or "").strip()]
        keys = ("report_params", "report_grads", "prefix", "skip_nan_params", "trigger")
        return body.node(type=kind, links=links, **body.present(*keys))
    if kind == "Evaluator":
        return _evaluator(body)
    if kind == "custom" and launch.n_ranks > 1:
        logger.warning(f"{body.place}: left out under MPI, as the old trainer did")
        body.present(*body.values)
        return None
    if kind == "custom":
        when = {"call_on": body.at("trigger")} if body.get("trigger") else {}
        return body.component(**body.arguments(), ranks="main", **when)
    return body.node(type=kind, **body.present(*_PLAIN_EXTENSIONS[kind]))


def _evaluator(body: OldSection) -> Section:
    """Run a user's evaluator on rank 0 over all the data, since scores of shards do not average."""
    body.require("prefix")
    trigger, module = body.require("trigger"), body.get("module")
    if not module:
        leading = ("$valid_iterator", "$train_chain", "$devices")
        return body.component(*leading, **body.arguments(), ranks="main", call_on=trigger)
    if body.get("args"):
        logger.warning(f"{body.where('args')}: ignored beside `module`, as the old trainers did")
    if str(module).startswith("chainer.training") and body.get("name") == "Evaluator":
        return body.node(type="Evaluator", trigger=trigger)
    return body.component("$valid_iterator", "$predictor", ranks="main", call_on=trigger)
