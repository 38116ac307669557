"""Declares the keys of a config, and loads one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from chainer_det.config.checker import check
from chainer_det.config.inheritance import find_config, load_tree
from chainer_det.config.kinds import (
    Count,
    InputPath,
    InSlot,
    NameOrPath,
    Natural,
    Positive,
    Share,
    Shorthand,
)
from chainer_det.config.legacy.reading import Launch
from chainer_det.config.legacy.translation import translate
from chainer_det.config.tree import IN_CODE, Origin, Place, Section
from chainer_det.data.discovery.nodes import spell_out, spell_out_for_training
from chainer_det.data.images import Alpha, Exif
from chainer_det.data.pixel_range import PixelRange
from chainer_det.data.separation import Overlap
from chainer_det.data.tiles import TilesSetting
from chainer_det.data.validation.cleaning import Inverted, Repeated
from chainer_det.errors import UserError
from chainer_det.kernels.plug import Kernels
from chainer_det.registry import SLOTS
from chainer_det.runs.folder import CONFIG, INFO, read_info
from chainer_det.runs.migrate import upgrade_config
from chainer_det.runtime.device import DeviceSetting
from chainer_det.runtime.gpu_settings import GPUSettings
from chainer_det.runtime.world import launched_as
from chainer_det.training.timing.clock import Pace
from chainer_det.training.timing.triggers import Mode
from chainer_det.training.update.loss_scaling import LossScale
from chainer_det.training.update.parameters import Hook, Rule
from chainer_det.training.update.updater import Precision

DatasetNode = Annotated[object, InSlot("dataset")]
Length = tuple[Positive, Literal["iteration", "epoch", "minute", "hour"]]
Model = Annotated[object, InSlot("model")]
TaskName = Literal["boxes", "instance_masks", "rotated_boxes", "keypoints"]


@dataclass(frozen=True)
class DataKeys:
    train: DatasetNode | Sequence[DatasetNode]
    valid: DatasetNode | Sequence[DatasetNode] | None = None
    test: DatasetNode | Sequence[DatasetNode] | None = None
    path: InputPath | None = None  # `spell_out` replaces this by the three keys above.
    classes: Sequence[str] | None = None
    rename: Mapping[str, str | None] | None = None
    batch_size: Count = 8
    valid_batch_size: Count | None = None
    workers: Natural = 1
    shuffle: bool = True
    repeat_threshold: Share | None = None
    as_is: bool = False
    augment: Sequence[Annotated[object, InSlot("augmentation")]] | None = None
    merge_listed_spellings: bool | None = None
    overlap: Overlap | None = None
    # These are the defaults of every built-in dataset's options.
    skip_bad_images: bool | None = None
    inverted_boxes: Inverted | None = None
    repeated_boxes: Repeated | None = None
    exif: Exif | None = None
    pixel_range: PixelRange | None = None
    alpha: Alpha | None = None
    always_turn_tiff: bool | None = None


@dataclass(frozen=True)
class Interval:
    """A range of values to search. They are whole numbers if both ends are."""

    low: float
    high: float
    log: bool = False
    step: float | None = None


@dataclass(frozen=True)
class Search:
    """The `tune` key says what a search varies, and which score it improves."""

    space: Mapping[str, Interval | Sequence[object]]  # Each dotted key has a range or choices.
    trials: Count = 20
    monitor: str = "validation/main/map"
    mode: Mode = "auto"
    prune: bool = True
    startup_trials: Natural = 3  # These are never pruned.


@dataclass(frozen=True)
class Keys:
    stop: Length | Annotated[object, InSlot("trigger")] | Literal["auto"]
    model: Model
    data: Annotated[DataKeys, Shorthand(spell_out_for_training)]
    optimizer: Annotated[object, InSlot("optimizer")]
    task: TaskName | None = None
    seed: Natural = 0
    out: str | None = None
    weights: NameOrPath | None = None
    optimizer_state: NameOrPath | None = None
    tiles: TilesSetting = None
    threshold: Share | Literal["best"] | None = None
    device: DeviceSetting = "auto"
    gpu: GPUSettings | None = None
    communicator: Literal["auto", "naive", "flat", "non_cuda_aware", "pure_nccl"] = "auto"
    precision: Precision = "float32"
    loss_scale: LossScale | None = None
    reference_batch_size: Count | None = None
    kernels: Kernels = "fast"
    parameters: Mapping[str, Rule] | None = None
    hooks: Sequence[Hook] | None = None
    train_chain: Annotated[object, InSlot("train_chain")] | None = None
    updater: Annotated[object, InSlot("updater")] | None = None
    extensions: Mapping[str, Annotated[object, InSlot("extension")]] | None = None
    tune: Search | None = None
    pace: Pace | None = None  # A run with a time budget saves this when it ends.


@dataclass(frozen=True)
class DataKeysToScore(DataKeys):
    train: DatasetNode | Sequence[DatasetNode] | None = None


@dataclass(frozen=True, kw_only=True)
class KeysToScore(Keys):
    """The keys of a config that is not trained, and so needs only its model."""

    stop: Length | Annotated[object, InSlot("trigger")] | Literal["auto"] | None = None
    model: Model | None = None  # An export needs none.
    data: Annotated[DataKeysToScore, Shorthand(spell_out)] | None = None  # type: ignore[assignment]
    optimizer: Annotated[object, InSlot("optimizer")] | None = None


class Config(Section):
    """A checked config: nested dicts and lists, which may be edited before building."""

    name = "run"  # This names the default `out`.
    file: Path | None = None
    copies: Mapping[str, Path] = {}  # The run folder also keeps these files, by these names.

    @property
    def place(self) -> Place:
        return Place("", Origin(str(self.file)) if self.file else IN_CODE)

    def where(self, *keys: str) -> Place:
        place, node = self.place, self
        for key in keys:
            place, node = place.child(node, key), node[key]
        return place


def load_config(path: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Read and check a config file, a run's or a bundled one. `overrides` are `key.path=value`."""
    return load_for(Launch(n_ranks=launched_as()[1]), path, overrides)


def load_for(launch: Launch, path: str | Path, overrides: Iterable[str] = ()) -> Config:
    file, overrides = find_config(path), list(overrides or ())
    config = Config()
    config.file = file
    config.name = read_info(file.parent)["name"] if is_saved_config(file) else file.stem
    translation = translate(load_tree(file), file, overrides, launch)
    config.update(translation.tree)
    config.origins, config.copies = translation.tree.origins, translation.copies
    upgrade_config(config, file, is_saved_config(file))
    edited = {text.partition("=")[0].strip() for text in overrides} - {"out", "device"}
    if edited or (config.origins.get("pace") or IN_CODE).source != str(file):
        config.pop("pace", None)  # Another experiment has another pace.
    if isinstance(model := config.get("model"), dict) and model.get("type") == "DETR":
        raise UserError(
            f"{path}: DETR predicts, scores and exports, but does not train. To learn your own "
            "classes, train `finetune`, or `finetune_large`, which starts from DETR's backbone."
        )
    return checked(config)


def load_unchecked(path: str | Path, overrides: Iterable[str] = ()) -> Section:
    """Return the native tree of any config, for using its model without training it.

    Like a run's saved tree, it is unchecked, since its data may be absent: check the keys that you
    need. Its `data` may still hold paths, which checking against `Keys` or `spell_out` replaces.

    This also reads a legacy `mode: Test` config. Its `weights` is `pretrained_model.path` or None.
    Its test data stands as `train`, `valid` and `test`: VOC2007's if it has none and has 20
    classes, and else None. `data.classes` has VOC's names if they apply, and else None.
    """
    file = find_config(path)
    launch = Launch(n_ranks=launched_as()[1], trains=False)
    tree = translate(load_tree(file), file, list(overrides), launch).tree
    upgrade_config(tree, file, is_saved_config(file))
    return tree


def checked(tree: Mapping[str, Any], keys: type[Keys] = Keys, file: Path | None = None) -> Config:
    """Check `tree`, which may have been written or edited in Python."""
    config = Config()
    config.file = file
    if isinstance(tree, Config):
        config.name, config.file, config.copies = tree.name, tree.file, tree.copies
    section = check(tree, keys, SLOTS, config.place)
    config.update(section)
    config.origins = section.origins
    return config


def is_saved_config(file: Path) -> bool:
    return file.name == CONFIG and (file.parent / INFO).is_file()
