"""Loads a detector from a run folder, or from a config and its weights."""

import contextlib
import copy
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, overload

import chainer
import numpy as np
from PIL.Image import Image

from chainer_det.builder.context import Context
from chainer_det.builder.datasets import saved_image_rule
from chainer_det.builder.model import build_model
from chainer_det.config.checker import check
from chainer_det.config.components import components_in
from chainer_det.config.inheritance import bundled_configs, is_path, with_path
from chainer_det.config.kinds import NameOrPath
from chainer_det.config.tree import Place, Section
from chainer_det.data import images
from chainer_det.data.tiles import Tiles, TilesSetting, tiles_from
from chainer_det.data.validation.image_checks import MIN_CONTRAST
from chainer_det.errors import UserError, listing
from chainer_det.inference.given_images import checked_for_predict, pixels_of
from chainer_det.inference.lone_config import complete, fill_in_training_keys
from chainer_det.inference.result import DetectionResult
from chainer_det.inference.thresholds import Threshold, Thresholds, ThresholdSetting
from chainer_det.inference.weights import Weights
from chainer_det.kernels.plug import Kernels, use_kernels, without_random_weights
from chainer_det.models.detector_model import DetectorModel, Predictor, predictor_of
from chainer_det.models.tiled import in_tiles
from chainer_det.registry import SLOTS
from chainer_det.runs.folder import read_info
from chainer_det.runs.stored_run import saved_config, weights_in
from chainer_det.runtime import gpu_settings
from chainer_det.runtime.device import DeviceSetting, select_device, wants_gpu
from chainer_det.runtime.gpu_settings import GPUSettings
from chainer_det.runtime.threads import compute_threads
from chainer_det.runtime.world import Alone, Communicator
from chainer_det.schema import Model, is_saved_config, load_unchecked
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import Detections, as_chainercv
from chainer_det.training.evaluators.base import BATCH_SIZE

Source = str | os.PathLike[str] | Image | np.ndarray

logger = logging.getLogger(__name__)


class Detector:
    """A trained model with its class names. `model` is the Chainer link."""

    def __init__(
        self,
        model: chainer.Link,
        info: dict[str, Any],
        kernels: Kernels,
        n_threads: int,
        image_rule: images.ImageRule = images.DEFAULT_RULE,
        tiles: Tiles | None = None,
        thresholds: Thresholds | None = None,
        gpu: GPUSettings | None = None,
    ) -> None:
        predictor = predictor_of(model)
        self.model, self.tiles = model, tiles
        self.predictor = in_tiles(predictor, tiles) if predictor else None
        self.label_names: tuple[str, ...] = tuple(info["label_names"] or map(str, range(1000)))
        self.category_ids: dict[str, int | str] = info["category_ids"]
        self._kernels, self._n_threads, self._gpu = kernels, n_threads, gpu or GPUSettings()
        self.image_rule = image_rule
        self._is_threshold_set = False  # By the caller, through `score_thresh` or a preset.
        self.thresholds = thresholds or Thresholds()
        self.stored = self.thresholds.stored

    def read_image(self, path: str | Path) -> Array:
        """An image for `predict`, read as the run's training images were."""
        return images.to_chw(self.read_pixels(path))

    def read_pixels(self, path: str | Path) -> Array:
        """As `read_image`, but HWC uint8."""
        pixels = images.read_pixels(path, self.image_rule)
        if np.ptp(pixels) < MIN_CONTRAST and images.probe(path, self.image_rule).is_deep:
            logger.warning(
                f"{path} reads as nearly blank: its values do not suit the run's "
                f"`data.pixel_range`, which is {self.image_rule.pixel_range}."
            )
        return pixels

    @overload
    def detect(  # type: ignore[overload-overlap]  # A str is a sequence too.
        self, source: Source, threshold: ThresholdSetting = None
    ) -> DetectionResult: ...

    @overload
    def detect(
        self, source: Sequence[Source], threshold: ThresholdSetting = None
    ) -> list[DetectionResult]: ...

    def detect(
        self, source: Source | Iterable[Source], threshold: ThresholdSetting = None
    ) -> DetectionResult | list[DetectionResult]:
        """The objects in an image file, a PIL image or an HWC RGB array. A list gives a list.

        `threshold` is the lowest score, or "best". By default it is a `score_thresh` that you have
        set, or else the config's `threshold`, or else the saved best, or else 0.5.
        """
        is_one = isinstance(source, str | os.PathLike | np.ndarray | bytes)
        if is_one or not isinstance(source, Iterable):
            return self.detect([cast(Source, source)], threshold)[0]
        lowest, sources, results = self.threshold(threshold).value, list(source), []
        for start in range(0, len(sources), BATCH_SIZE):
            batch = [self._pixels(item) for item in sources[start : start + BATCH_SIZE]]
            for pixels, found in zip(batch, self.find(batch, lowest)):
                found = found.only(np.argsort(-found.score, kind="stable"))
                results.append(DetectionResult(pixels, found, self.label_names, lowest))
        return results

    def threshold(self, requested: ThresholdSetting = None) -> Threshold:
        """The one that `detect` uses."""
        if requested is None and self._is_threshold_set:
            return Threshold(self.model.score_thresh, "as set")
        return self.thresholds.in_force(requested)

    def find(self, batch: Sequence[Array], threshold: float) -> list[Detections]:
        """For HWC images: the detections that reach `threshold`, cut to their image."""
        self.require_predictor()
        model = copy.copy(self.model)  # Shares the weights. Another thread may want other scores.
        model.score_thresh = threshold
        with self.computing():
            results = in_tiles(cast(Predictor, predictor_of(model)), self.tiles).detect(batch)
        return [
            found.only(found.score >= threshold).clipped(pixels.shape[:2])
            for pixels, found in zip(batch, results)
        ]

    def _pixels(self, source: Source) -> Array:
        if isinstance(source, str | os.PathLike):
            return self.read_pixels(Path(source))
        return pixels_of(source, self.image_rule)

    def predict(self, imgs: Sequence[Array]) -> tuple[list[Array], list[Array], list[Array]]:
        """CHW RGB images from 0 to 255, to the boxes, labels and scores of each."""
        predictor = self.require_predictor()
        imgs = checked_for_predict(imgs, isinstance(self.model, DetectorModel))
        with self.computing():
            if self.tiles:
                return as_chainercv(predictor.detect(img.transpose(1, 2, 0) for img in imgs))
            return self.model.predict(imgs)

    def require_predictor(self) -> Predictor:
        if self.predictor is None:
            raise UserError(f"the model {type(self.model).__name__} has no `predict` method")
        return self.predictor

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """The model's device, the run's kernels, and Chainer's settings for inference."""
        with (
            chainer.using_device(self.model.device),
            gpu_settings.applied(self._gpu),
            use_kernels(self._kernels, self._n_threads),
            chainer.using_config("train", False),
            chainer.no_backprop_mode(),
        ):
            yield

    def use_preset(self, preset: str) -> None:
        """ChainerCV's thresholds: "visualize" keeps sure detections, "evaluate" nearly all."""
        if hasattr(self.model, "use_preset"):
            self.model.use_preset(preset)
            self._is_threshold_set = True

    @property
    def score_thresh(self) -> float:
        return self.model.score_thresh

    @score_thresh.setter
    def score_thresh(self, value: float) -> None:
        self.model.score_thresh, self._is_threshold_set = value, True


def load_detector(
    run: str | Path,
    weights: str | Path = "last",
    device: DeviceSetting = "auto",
    tile: int | None = None,
    insize: int | Size | None = None,
) -> Detector:
    """The detector of a run folder, with its "last" or "best" weights or those of a file.

    `run` may also be a config, whose weights are `weights`, or else its own `pretrained`.
    `tile` replaces the side of the run's tiles, and 0 turns them off. `insize` replaces the size of
    the network's input.
    """
    overrides = [f"device={device}"]
    if tile is not None:
        overrides.append(f"tiles={tile or 'null'}")
    return open_detector(Path(run), saved_tree(Path(run), overrides), weights, Alone(), insize)


def run_folder(source: Path) -> Path | None:
    """The run folder that `source` is, or whose config it is. None for any other config."""
    if source.is_file():
        return source.parent if is_saved_config(source) else None
    is_config = str(source) in bundled_configs() or source.suffix in (".yaml", ".yml")
    return None if is_config and not source.is_dir() else source


def saved_tree(source: Path, overrides: Iterable[str] = ()) -> Section:
    """A run's config, or any other, unchecked: its data and its GPU may be on another machine."""
    if run := run_folder(source):
        return saved_config(run, ["device=auto", *overrides])
    if source.suffix in (".npz", ".weights"):
        raise UserError(f"{source} holds only weights; give its CONFIG, and --weights {source}")
    tree = load_unchecked(source, ["device=auto", *overrides])
    fill_in_training_keys(tree)
    if is_path(tree["data"]):
        tree["data"] = with_path(tree["data"], tree.origins["data"])
    for key in ("model", "data"):
        if not isinstance(tree.get(key), dict):
            raise UserError(f"{source}: needs `{key}`, as a mapping")
    return tree


def checked_key(tree: Section, key: str, kind: object) -> Any:
    return check(tree.get(key), kind, SLOTS, Place().child(tree, key))


def open_detector(
    source: Path,
    tree: Section,
    weights: str | Path,
    comm: Communicator,
    insize: int | Size | None = None,
) -> Detector:
    """`tree` is `saved_tree(source)`. For a config, its `auto` settings are replaced."""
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
    else:
        own = checked_key(tree, "weights", NameOrPath | None)
        own = own or (node.get("pretrained") if node.built_in else None)
        loaded = Weights.of_config(source, weights, own)
        info = complete(tree, source, loaded)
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
    generator_state = np.random.get_state()
    # A user's own component may draw arrays that it does not save.
    is_ours = all(part.built_in for part in components_in([node]))
    drawing = without_random_weights() if is_ours else contextlib.nullcontext()
    with use_kernels(kernels, n_threads), drawing:
        model = build_model(node, context)
    np.random.set_state(generator_state)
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


def _set_input_size(model: chainer.Link, size: int | Size) -> None:
    if not isinstance(model, DetectorModel):
        raise UserError(f"the input size of {type(model).__name__} is not ours to set")
    try:
        model.set_input_size(size if isinstance(size, int) else (size[0], size[1]))
    except (AssertionError, RuntimeError) as error:  # Chainer's, for a map without any cell.
        raise UserError(f"an input size of {size} is too small for this model: {error}") from error
