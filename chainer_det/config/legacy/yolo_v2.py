"""Translates the YAML of Yolo_v2_chainer."""

import logging
import shlex
from collections.abc import Collection
from pathlib import Path

from chainer_det.config.legacy.reading import (
    Launch,
    Located,
    OldSection,
    Translation,
    refuse_several_gpus,
)
from chainer_det.config.tree import Section
from chainer_det.errors import UserError, suggest

KEYS = (
    "mode",
    "end_trigger",
    "results",
    "gpus",
    "seed",
    "version",
    "model",
    "dataset",
    "iterator",
    "updater",
    "optimizer",
    "extension",
)
_HOOK_ARGUMENTS = {
    "WeightDecay": "rate",
    "Lasso": "rate",
    "GradientClipping": "threshold",
    "GradientLARS": "threshold",
    "GradientNoise": "eta",
}
_WORKER_COUNTS = {
    "SerialIterator": None,
    "MultiprocessIterator": "n_processes",
    "MultithreadIterator": "n_threads",
}
_UPDATERS = ("StandardUpdater", "ParallelUpdater", "MultiprocessParallelUpdater")
_VOC_NAMES = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)
# The old evaluation script scored on this dataset, whatever the config said.
_VOC07_TEST = {
    "type": "chainercv.datasets.VOCBboxDataset",
    "year": "2007",
    "split": "test",
    "use_difficult": True,
    "return_difficult": True,
}

logger = logging.getLogger(__name__)


def translate(old: OldSection, file: Path, launch: Launch) -> Translation:
    if old.get("mode") == "Test":
        if not launch.trains:
            return Translation(_test_tree(old, launch))
        name = shlex.quote(str(file))
        raise UserError(
            f"{old.where('mode')}: a Test config trains nothing. Run it with `chainer-det eval "
            f"{name}`, or give it to `predict` or `export` in the same way; "
            "`--weights FILE` replaces its pretrained_model."
        )
    model, optimizer = old.require_child("model"), old.require_child("optimizer")
    updater = old.child("updater")
    kind = _choice(updater, "name", _UPDATERS, "StandardUpdater")
    gpus = _gpus(old, launch)[: 1 if kind == "StandardUpdater" else None]
    if len(gpus) > 1 and launch.n_ranks == 1:
        refuse_several_gpus(updater.place, file, gpus, "")
    divided = kind == "ParallelUpdater"
    # ParallelUpdater adds up its GPUs' gradients, where ranks average them.
    summing = []
    if divided and launch.n_ranks > 1:
        summing.append(updater.node(type="GradientScaling", rate=launch.n_ranks))
    end = _trigger(old, "end_trigger", required=True)
    tree = old.node(
        stop=end,
        seed=old.at("seed", 8964),
        out=str(launch.result_dir) if launch.result_dir else old.require("results"),
        device="cpu" if not gpus else gpus[0] if launch.n_ranks == 1 else 0,
        gpu=old.node(workspace_mb=1024),
        model=_model(model),
        train_chain=model.node(type="OwnLoss"),
        data=_data(old, 1 if divided else launch.n_ranks),
        optimizer=optimizer.as_optimizer("name"),
        hooks=summing + _hooks(optimizer.child("hook")),
        extensions=old.node(**_extensions(old.child("extension"), end)),
    )
    old.get("results")  # The key counts as read, even where --result_dir replaces it.
    return Translation(tree, {"config_0.yaml" if file.name == "config.yaml" else file.name: file})


def _model(model: OldSection) -> Located:
    model.require("architecture")
    weights = model.at("pretrained_model")
    node = model.component(
        model.node(**model.arguments("architecture")),
        pretrained_model=Located(weights.value or None, weights.origin),
    )
    return Located(node, model.place.origin)


def _test_tree(old: OldSection, launch: Launch) -> Section:
    """Translate a `mode: Test` config: its model, its weights, and its test data as every split."""
    old.present(*KEYS)  # A Test file is often a training file with another mode.
    model, dataset, gpus = old.require_child("model"), old.child("dataset"), _gpus(old, launch)
    node, source = _model(model), model.child("pretrained_model")
    weights = source.at("path")
    if weights.value and not source.get("download"):
        source.values["path"] = None  # We load it, so that `--weights` can replace a missing file.

    dataset.present("train", "train2", "valid")
    own = dataset.child("test") if dataset.get("test") else dataset.child("valid")
    n_classes = model.get("architecture").get("n_classes")
    is_voc = n_classes == len(_VOC_NAMES.split()) or (n_classes is None and not own.values)
    test = old.node(**_VOC07_TEST) if is_voc else None
    if own.values:
        test = own.component(**own.arguments())
    return old.node(
        seed=old.at("seed", 8964),
        device=gpus[0] if gpus else "cpu",
        model=node,
        weights=weights,
        train_chain=model.node(type="OwnLoss"),
        data=dataset.node(
            train=test, valid=test, test=test, classes=_VOC_NAMES.split() if is_voc else None
        ),
        extensions=old.node(validation=old.node(type="DetectionVOCEvaluator", use_07_metric=True)),
    )


def _choice(old: OldSection, key: str, choices: Collection[str], default: str | None = None) -> str:
    name = old.get(key, default) or old.require(key).value
    if not isinstance(name, str) or name not in choices:
        raise UserError(f"{old.where(key)}: {name} is not known{suggest(name, choices)}")
    return name


def _gpus(old: OldSection, launch: Launch) -> list[int]:
    listed = old.get("gpus", [])
    ids = launch.gpus or ([0] if launch.gpu else listed)
    if not isinstance(ids, list | tuple) or not all(type(id) is int for id in ids):
        raise UserError(f"{old.where('gpus')}: expected a list of GPU numbers")
    return [id for id in ids if id >= 0]


def _trigger(old: OldSection, key: str = "trigger", required: bool = False) -> Located:
    value, origin = old.require(key) if required else old.at(key, [1, "epoch"])
    if isinstance(value, list) and len(value) == 2 and isinstance(value[0], float):
        value = [int(value[0]), value[1]]
    return Located(value, origin)


def _data(old: OldSection, n_batches: int) -> Located:
    dataset, iterator = old.require_child("dataset"), old.require_child("iterator")
    dataset.require("train")
    dataset.get("test")
    parts = {
        name: part.component(**part.arguments())
        for name in ("train", "train2", "valid")
        if (part := dataset.child(name)).values
    }
    options = iterator.child("args")
    counter = _WORKER_COUNTS[_choice(iterator, "name", _WORKER_COUNTS)]
    options.present("n_prefetch", "shared_mem", "dataset_timeout", "maxtasksperchild")
    batch_size = iterator.require_count("train_batchsize")
    module = "transform" if old.get("version", "2") == "2" else "v3_transform"
    transform = old.node(
        type="YOLOTransform", transform=f"datasets.{module}.Transform", batchsize=batch_size
    )
    data = dataset.node(
        train=[parts[name] for name in ("train", "train2") if name in parts],
        valid=parts.get("valid"),
        as_is=True,
        batch_size=Located(batch_size.value * n_batches, batch_size.origin),
        valid_batch_size=iterator.at("test_batchsize"),
        workers=options.at(counter, 1) if counter else 0,
        shuffle=options.at("shuffle", True),
        augment=[transform],
    )
    return Located(data, dataset.place.origin)


def _hooks(hooks: OldSection) -> list[Section]:
    for name in hooks.values.keys() - _HOOK_ARGUMENTS.keys():
        raise UserError(f"{hooks.where(name)}: unknown hook{suggest(name, _HOOK_ARGUMENTS)}")
    return [
        hooks.node(type=name, **{_HOOK_ARGUMENTS[name]: hooks.require(name)})
        for name in hooks.values
    ]


def _extensions(listed: OldSection, end: Located) -> dict[str, Located]:
    nodes = {}
    for kind in listed.values:
        body = listed.child(kind)
        if (node := _extension(kind, body, end)) is None:
            logger.warning(f"{body.place}: unknown extension, and ignored")
            body.present(*body.values)
        else:
            nodes["validation" if kind == "Evaluator" else kind] = Located(node, body.place.origin)
    drop, curves = nodes.get("ExponentialShift"), ("PolynomialShift", "DarknetLRScheduler")
    for curve in filter(None, map(nodes.get, curves)):
        if drop and curve.value.get("attr", "lr") == drop.value["attr"]:
            logger.warning(
                f"{drop.origin}: ExponentialShift is ignored: {curve.value['type']} overwrites it"
            )
            nodes.pop("ExponentialShift", None)
    return nodes


def _extension(kind: str, body: OldSection, end: Located) -> Section | None:
    trigger = _trigger(body)
    if kind in ("LogReport", "observe_lr", "snapshot"):
        return body.node(type=kind, trigger=trigger)
    if kind == "dump_graph":
        return body.node(type=kind, root_name=body.require("name"))
    if kind == "PrintReport":
        names, origin = body.require("name")
        entries = names.split() if isinstance(names, str) else names
        return body.node(type=kind, entries=Located(entries, origin), trigger=trigger)
    if kind == "ProgressBar":
        return body.node(type=kind, **body.present("update_interval"))
    if kind == "snapshot_object":
        args = body.child("args")
        if args.get("method") == "best":
            best = args.node(type="MaxValueTrigger", key=args.require("name"), trigger=trigger)
            trigger = Located(best, args.place.origin)
        return body.node(type=kind, filename="yolov2_{.updater.iteration}", trigger=trigger)
    if kind == "ExponentialShift":
        points = body.node(
            type="ManualScheduleTrigger", points=body.require("numbers"), unit=body.require("name")
        )
        return body.node(
            type=kind, attr=body.at("attr", "lr"), rate=body.require("rate"), trigger=points
        )
    if kind == "PolynomialShift":
        return body.node(type=kind, until=end, **body.child("args").present("power", "attr"))
    if kind == "DarknetLRScheduler":
        keys = ("attr", "rate", "step_trigger", "power", "burn_in", "init", "target")
        return body.node(type=kind, **body.child("args").present(*keys))
    if kind == "Evaluator":
        arguments: dict[str, object] = {**body.arguments()}
        if "label_names" in arguments:
            wants_voc_names = body.get("args")["label_names"] in (None, "voc")
        else:
            wants_voc_names = body.takes("label_names")
        if wants_voc_names:
            arguments["label_names"] = _VOC_NAMES.split()
        return body.component(
            "$valid_iterator", "$model", **arguments, ranks="main", call_on=trigger
        )
    return None
