"""Loads a detector from a run folder, from a config and its weights, or from an export."""

import contextlib
import os
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import chainer
import numpy as np

from chainer_det.builder.context import Context
from chainer_det.builder.datasets import saved_image_rule
from chainer_det.builder.model import build_model
from chainer_det.config.checker import check
from chainer_det.config.components import components_in
from chainer_det.config.inheritance import apply_overrides, bundled_configs, is_paths, with_path
from chainer_det.config.kinds import NameOrPath, Natural
from chainer_det.config.tree import Place, Section
from chainer_det.data.tiles import TilesSetting, tiles_from
from chainer_det.errors import UserError, listing, nearest
from chainer_det.inference.detector import Detector
from chainer_det.inference.lone_config import completed
from chainer_det.inference.onnx_model import (
    Metadata,
    OnnxModel,
    exported_weights,
    is_export,
    read_export,
)
from chainer_det.inference.thresholds import Thresholds, ThresholdSetting
from chainer_det.inference.weights import Weights
from chainer_det.kernels.plug import Kernels, use_kernels, without_random_weights
from chainer_det.models.detector_model import DetectorModel
from chainer_det.models.detr.network import DETR
from chainer_det.models.detr.weights import COCO_IDS
from chainer_det.registry import SLOTS
from chainer_det.runs.folder import INFO, read_info
from chainer_det.runs.stored_run import StoredRun, saved_config, weights_in
from chainer_det.runtime import gpu_settings
from chainer_det.runtime.device import DeviceSetting, select_device, wants_gpu
from chainer_det.runtime.gpu_settings import GPUSettings
from chainer_det.runtime.threads import compute_threads
from chainer_det.runtime.world import Alone, Communicator
from chainer_det.schema import Model, TaskName, is_saved_config, load_unchecked
from chainer_det.structures.boxes import Size


def load_detector(
    run: str | os.PathLike[str],
    weights: str | Path = "last",
    device: DeviceSetting = "auto",
    tile: int | None = None,
    insize: int | Size | None = None,
) -> Detector:
    """Load the detector of a run folder, with its "last" or "best" weights or those of a file.

    `run` may also be "detr", which finds COCO's classes, an ONNX export, or a config. A config's
    weights are `weights`, or else its own `pretrained`. `tile` replaces the side of the run's
    tiles, and 0 turns them off. `insize` replaces the size of the network's input.
    """
    overrides = [f"device={device}"]
    if tile is not None:
        overrides.append(f"tiles={tile or 'null'}")
    return open_detector(Path(run), saved_tree(Path(run), overrides), weights, Alone(), insize)


def run_folder(source: Path) -> Path | None:
    """Return the run folder that `source` is, or whose config it is. Any other config has none."""
    if source.is_file():
        return source.parent if is_saved_config(source) else None
    is_config = str(source) in bundled_configs() or source.suffix in (".yaml", ".yml")
    return None if is_config and not (source / INFO).is_file() else source


def saved_tree(source: Path, overrides: Iterable[str] = ()) -> Section:
    """Return the config of `source` unchecked, since its data and its GPU may be elsewhere."""
    if is_export(source):
        return _tree_of_export(source, overrides)
    if run := run_folder(source):
        if not run.exists():
            raise UserError(f"{run} is not a run folder: no such folder{_what_works(run)}")
        return saved_config(run, ["device=auto", *overrides])
    if source.suffix in (".npz", ".weights"):
        raise UserError(f"{source} holds only weights; give its CONFIG, and --weights {source}")
    tree = load_unchecked(source, ["device=auto", *overrides])
    _complete_data(tree)
    for key in ("model", "data"):
        if not isinstance(tree.get(key), dict):
            raise UserError(f"{source}: needs `{key}`, as a mapping")
    return tree


def _complete_data(tree: Section) -> None:
    tree["data"] = tree.get("data") or Section()
    if is_paths(tree["data"]):
        tree["data"] = with_path(tree["data"], tree.origins["data"])


def _tree_of_export(file: Path, overrides: Iterable[str]) -> Section:
    """Returns the config of the export's run, or only the overrides if that run is gone."""
    about, tree = Metadata.of(read_export(file)), Section()
    if (stored := exported_weights(about, file)) and stored.folder:
        return saved_config(stored.folder, ["device=cpu", *overrides])
    task = [f"task={name}" for name in about.tasks if name in get_args(TaskName)][-1:]
    apply_overrides(tree, ["device=cpu", *task, *overrides])
    _complete_data(tree)
    return tree


def _what_works(missing: Path) -> str:
    """Returns the end of an error message, which names `detr` and the runs nearby."""
    files = [*missing.parent.glob(f"*/{INFO}"), *Path("runs").glob(f"*/{INFO}")]
    runs = sorted({str(file.parent) for file in files})
    guess = f"; did you mean {near}?" if (near := nearest(missing, ["detr", *runs])) else "."
    return f"{guess} These work: {listing(['detr (needs no training)', *runs], 10)}"


def checked_key(tree: Section, key: str, kind: object) -> Any:
    return check(tree.get(key), kind, SLOTS, Place().child(tree, key))


def open_detector(
    source: Path,
    tree: Section,
    weights: str | Path,
    comm: Communicator,
    insize: int | Size | None = None,
) -> Detector:
    """Build the detector and load its weights. `tree` is what `saved_tree(source)` returns."""
    if is_export(source) or is_export(weights):
        return _open_export(source, tree, weights, comm, insize)
    node = checked_key(tree, "model", Model)
    if run := run_folder(source):
        info, loaded = read_info(run), Weights.at(weights_in(run, weights))
        trained_at = saved_tree(run)["model"].get("insize")
        if node.built_in and trained_at and node.get("insize", trained_at) != trained_at:
            # The layers depend on the size that the model was built for, so it changes afterwards.
            insize, node["insize"] = insize or node["insize"], trained_at
        if (names := loaded.label_names) and list(names) != info["label_names"]:
            raise UserError(
                f"{loaded.source} is for other classes than {run}: {listing(names, 20)}"
            )
    elif node.entry.target is DETR:
        info = {"label_names": list(COCO_IDS), "category_ids": COCO_IDS}
        loaded = Weights((node.get("pretrained") or "coco") if weights == "last" else weights)
    else:
        own = checked_key(tree, "weights", NameOrPath | None)
        own = own or (node.get("pretrained") if node.built_in else None)
        loaded = Weights.of_config(source, weights, own)
        tree, info = completed(tree, source, loaded)
        node = checked_key(tree, "model", Model)
        if node.built_in and not info["label_names"]:
            raise UserError(f"{loaded.source} has no class names; give data.classes in {source}")
    if (tiles := checked_key(tree, "tiles", TilesSetting)) == "auto":
        raise UserError("tiles: auto is for training; give the side of a tile")
    kernels: Kernels = checked_key(tree, "kernels", Kernels | None) or "fast"
    n_threads = compute_threads(comm)
    setting = checked_key(tree, "device", DeviceSetting)
    gpu = GPUSettings(**checked_key(tree, "gpu", GPUSettings | None) or {})
    if wants_gpu(setting):
        gpu_settings.prepare_libraries(gpu)
    device = select_device(setting, comm)
    context = Context(comm, device, label_names=tuple(info["label_names"]))
    context.task = checked_key(tree, "task", TaskName | None)
    # A user's own component may draw arrays that it does not save, so it needs the run's seed.
    context.seed = checked_key(tree, "seed", Natural | None) or 0
    is_ours = all(part.built_in for part in components_in([node]))
    drawing = without_random_weights() if is_ours else contextlib.nullcontext()
    with use_kernels(kernels, n_threads), drawing, _keeping_random_state():
        model = build_model(node, context)
    loaded.load_into(model, context.label_names)
    if insize:
        with use_kernels(kernels, n_threads):
            _set_input_size(model, insize)
    model.to_device(device)
    image_rule = saved_image_rule(tree["data"])
    if image_rule.pixel_range == "auto":  # There was no data to choose it by.
        image_rule = replace(image_rule, pixel_range="high_byte")
    thresholds = Thresholds(loaded.stored, run, checked_key(tree, "threshold", ThresholdSetting))
    if hasattr(model, "use_preset"):
        model.use_preset("visualize")
    return Detector(model, info, kernels, n_threads, image_rule, tiles_from(tiles), thresholds, gpu)


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Restore the calling program's global generators, which building a model seeds."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


def _open_export(
    source: Path, tree: Section, weights: str | Path, comm: Communicator, insize: int | Size | None
) -> Detector:
    """Open the ONNX file `source`, or else the ONNX file `weights` for a run or a config."""
    file = source if is_export(source) else Path(weights)
    if is_export(source) and weights != "last":
        raise UserError(f"{file} holds its own weights; leave out --weights")
    if isinstance(checked_key(tree, "device", DeviceSetting), int):
        raise UserError(f"{file} runs on the CPU; for a GPU, use the run that it came from")
    n_threads = compute_threads(comm)
    model = OnnxModel(read_export(file), n_threads)
    if insize:
        model.set_input_size(insize)
    about = model.metadata
    stored = exported_weights(about, file)  # They know which images the model has seen.
    if run := run_folder(source):
        if read_info(run)["label_names"] != about.label_names:
            raise UserError(f"{file} is for other classes than {run}: {listing(about.label_names)}")
        stored = stored or StoredRun.open(run)
    setting: Any = checked_key(tree, "tiles", TilesSetting) if "tiles" in tree else "auto"
    tiles = about.tiles if setting == "auto" else tiles_from(setting)
    info = {"label_names": about.label_names, "category_ids": about.category_ids}
    thresholds = Thresholds(stored, None, model.own_threshold)
    return Detector(model, info, "fast", n_threads, about.reading, tiles, thresholds)


def _set_input_size(model: chainer.Link, size: int | Size) -> None:
    if not isinstance(model, DetectorModel):
        raise UserError(f"the input size of {type(model).__name__} is not ours to set")
    try:
        model.set_input_size(size if isinstance(size, int) else (size[0], size[1]))
    # Chainer raises these for a map without any cell.
    except (AssertionError, RuntimeError) as error:
        raise UserError(f"an input size of {size} is too small for this model: {error}") from error
