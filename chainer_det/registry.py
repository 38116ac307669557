"""Lists the built-in components, in one table for each place in a config that takes them."""

from typing import Literal

from chainer import optimizer_hooks, optimizers
from chainercv.links.model.ssd import GradientScaling

from chainer_det import data
from chainer_det.config.components import Entry, Slot
from chainer_det.config.kinds import Count, NonNegative, Positive, Share
from chainer_det.data.augment import colour, darknet, geometry, mixing
from chainer_det.data.augment.classification import RandomResizedCrop
from chainer_det.data.classification import ClassFolders
from chainer_det.data.holdout import Holdout
from chainer_det.kernels.muon import Muon
from chainer_det.models import adapters, anchor_free, classifier, faster_rcnn, multitask, ssd, yolo
from chainer_det.models.backbones import dinov2, resnet, tiny
from chainer_det.models.detr.network import DETR
from chainer_det.models.family import Family
from chainer_det.training.evaluators import pictures, predictions
from chainer_det.training.evaluators.scores import ScoreEvaluator
from chainer_det.training.evaluators.validation_loss import Evaluator
from chainer_det.training.reporting import observers, reports, trackers
from chainer_det.training.reporting.log_report import LogReport
from chainer_det.training.snapshots import saving
from chainer_det.training.timing import schedules, triggers
from chainer_det.training.timing.timeline import Deadline
from chainer_det.training.update.sgld import SGLD
from chainer_det.training.update.updater import StandardUpdater

_OPTIMIZER_KINDS = {
    **dict.fromkeys(("lr", "alpha", "eps", "eta", "weight_decay_rate"), NonNegative),
    **{"matrix_scale": NonNegative, "interval": Count},
    **dict.fromkeys(("momentum", "beta", "beta1", "beta2", "rho"), Share),
}


def _optimizer(target: type, **aliases: str) -> Entry:
    return Entry(target, _OPTIMIZER_KINDS, aliases)


def _on_validation_data(target: type, ranks: str) -> Entry:
    return Entry(target, wiring={"dataset": "valid"}, ranks=ranks)


FAMILIES = (
    ssd.FAMILY,
    faster_rcnn.FAMILY,
    anchor_free.FAMILY,
    yolo.FAMILY,
    multitask.FAMILY,
    classifier.FAMILY,
)

MODELS = {name: entry for family in FAMILIES for name, entry in family.models.items()}
MODELS["DETR"] = Entry(DETR)  # It does not train, so it is not a family.

BACKBONES = {
    "Tiny": Entry(tiny.Tiny),
    "ResNet18": Entry(resnet.ResNet18),
    "ResNet34": Entry(resnet.ResNet34),
    "ResNet50": Entry(resnet.ResNet50),
    "DINOv2": Entry(dinov2.DINOv2),
}

TRAIN_CHAINS = {
    **{name: entry for family in FAMILIES for name, entry in family.train_chains.items()},
    "OwnLoss": Entry(adapters.own_loss),
}

DATASETS = {
    "VOC": Entry(data.VOC),
    "COCO": Entry(data.COCO),
    "YOLO": Entry(data.YOLO),
    "CSV": Entry(data.CSV),
    "LabelMe": Entry(data.LabelMe),
    "CVAT": Entry(data.CVAT),
    "DOTA": Entry(data.DOTA),
    "EpicKitchens": Entry(data.EpicKitchens),
    "DeepFashion": Entry(data.DeepFashion),
    "Shapes": Entry(data.Shapes),
    "ClassFolders": Entry(ClassFolders),
    "Holdout": Entry(Holdout),
}

AUGMENTATIONS = {
    "RandomDistort": Entry(colour.RandomDistort),
    "RandomExpand": Entry(geometry.RandomExpand),
    "RandomIoUCrop": Entry(geometry.RandomIoUCrop),
    "RandomResizedCrop": Entry(RandomResizedCrop),
    "RandomFlip": Entry(geometry.RandomFlip),
    "RandomRotate": Entry(geometry.RandomRotate),
    "RandomRotate90": Entry(geometry.RandomRotate90),
    "ScaleJitter": Entry(geometry.ScaleJitter),
    "PadAndCrop": Entry(geometry.PadAndCrop),
    "PCALighting": Entry(colour.PCALighting),
    "DarknetJitter": Entry(darknet.DarknetJitter),
    "DarknetDistort": Entry(darknet.DarknetDistort),
    "MixUp": Entry(mixing.MixUp),
    "Mosaic": Entry(mixing.Mosaic),
    "YOLOTransform": Entry(adapters.yolo_transform),
}

OPTIMIZERS = {
    "SGD": _optimizer(optimizers.SGD),
    "MomentumSGD": _optimizer(optimizers.MomentumSGD),
    "CorrectedMomentumSGD": _optimizer(optimizers.CorrectedMomentumSGD),
    "NesterovAG": _optimizer(optimizers.NesterovAG),
    "Adam": _optimizer(optimizers.Adam, lr="alpha"),
    "AdamW": _optimizer(optimizers.AdamW, lr="alpha"),
    "Muon": _optimizer(Muon, lr="alpha"),
    "AMSGrad": _optimizer(optimizers.AMSGrad, lr="alpha"),
    "AdaBound": _optimizer(optimizers.AdaBound, lr="alpha"),
    "AMSBound": _optimizer(optimizers.AMSBound, lr="alpha"),
    "AdaDelta": _optimizer(optimizers.AdaDelta),
    "AdaGrad": _optimizer(optimizers.AdaGrad),
    "MSVAG": _optimizer(optimizers.MSVAG),
    "RMSprop": _optimizer(optimizers.RMSprop),
    "RMSpropGraves": _optimizer(optimizers.RMSpropGraves),
    "SMORMS3": _optimizer(optimizers.SMORMS3),
    "SGLD": Entry(SGLD),
}

HOOKS = {
    "WeightDecay": Entry(optimizer_hooks.WeightDecay, {"rate": NonNegative}),
    "Lasso": Entry(optimizer_hooks.Lasso, {"rate": NonNegative}),
    "GradientScaling": Entry(GradientScaling, {"rate": float}),
    "GradientClipping": Entry(optimizer_hooks.GradientClipping, {"threshold": Positive}),
    "GradientHardClipping": Entry(
        optimizer_hooks.GradientHardClipping, {"lower_bound": float, "upper_bound": float}
    ),
    "GradientNoise": Entry(optimizer_hooks.GradientNoise, {"eta": NonNegative}),
    "GradientLARS": Entry(optimizer_hooks.GradientLARS),
}

UPDATERS = {"StandardUpdater": Entry(StandardUpdater)}

TRIGGERS = {
    "IntervalTrigger": Entry(triggers.IntervalTrigger),
    "ManualScheduleTrigger": Entry(triggers.ManualScheduleTrigger),
    "MaxValueTrigger": Entry(triggers.MaxValueTrigger),
    "MinValueTrigger": Entry(triggers.MinValueTrigger),
    "TimeTrigger": Entry(triggers.TimeTrigger),
    "EarlyStoppingTrigger": Entry(triggers.EarlyStoppingTrigger),
}

EXTENSIONS = {
    "ExponentialShift": Entry(schedules.ExponentialShift, ranks="all"),
    "Warmup": Entry(schedules.Warmup, ranks="all"),
    "PolynomialShift": Entry(schedules.PolynomialShift, ranks="all"),
    "LinearShift": Entry(schedules.LinearShift, ranks="all"),
    "DarknetLRScheduler": Entry(schedules.DarknetLRScheduler, ranks="all"),
    "CosineAnnealing": Entry(schedules.CosineAnnealing, ranks="all"),
    "ManualShift": Entry(schedules.ManualShift, ranks="all"),
    "DetectionVOCEvaluator": _on_validation_data(predictions.DetectionVOCEvaluator, "all"),
    "DetectionCOCOEvaluator": _on_validation_data(predictions.DetectionCOCOEvaluator, "all"),
    "SemanticSegmentationEvaluator": _on_validation_data(
        predictions.SemanticSegmentationEvaluator, "all"
    ),
    "Evaluator": _on_validation_data(Evaluator, "all"),
    "ScoreEvaluator": _on_validation_data(ScoreEvaluator, "all"),
    "DetectionPictures": _on_validation_data(pictures.DetectionPictures, "main"),
    "LogReport": Entry(LogReport, ranks="main"),
    "PrintReport": Entry(reports.PrintReport, ranks="main"),
    "ProgressBar": Entry(reports.ProgressBar, ranks="main"),
    "PlotReport": Entry(reports.PlotReport, aliases={"file_name": "filename"}, ranks="main"),
    "observe_lr": Entry(observers.observe_lr, ranks="main"),
    "observe_value": Entry(observers.observe_value, ranks="main"),
    "ParameterStatistics": Entry(observers.ParameterStatistics, ranks="main"),
    "dump_graph": Entry(observers.DumpGraph, aliases={"out_name": "filename"}, ranks="main"),
    "TensorBoard": Entry(trackers.TensorBoard, ranks="main"),
    "Sacred": Entry(trackers.Sacred, ranks="main"),
    "snapshot": Entry(saving.Snapshot, ranks="main"),
    "snapshot_object": Entry(saving.SnapshotObject, wiring={"target": "model"}, ranks="main"),
    "BestModel": Entry(saving.BestModel, ranks="main"),
}

_CLASSES = ("comm", "n_fg_class", "label_names")
_TRAINING = (*_CLASSES, "model", "train_chain", "optimizer", "device", "device_id", "devices")
_DATA = ("train", "valid", "test", "valid_iterator", "valid_batch_size")

SLOTS = {
    "model": Slot(MODELS, (*_CLASSES, "task")),
    "backbone": Slot(BACKBONES, _CLASSES),
    "train_chain": Slot(TRAIN_CHAINS, (*_CLASSES, "model")),
    "dataset": Slot(DATASETS),
    "augmentation": Slot(AUGMENTATIONS, (*_CLASSES, "model"), {"until": Deadline | None}),
    "optimizer": Slot(OPTIMIZERS),
    "hook": Slot(HOOKS),
    "updater": Slot(UPDATERS, (*_TRAINING, "iterator", "seed", "precision", "loss_scale")),
    "trigger": Slot(TRIGGERS),
    "extension": Slot(
        EXTENSIONS,
        (*_TRAINING, *_DATA, "predictor", "run", "tiles"),
        {
            "trigger": triggers.Trigger | Literal["auto"],
            "call_on": triggers.Trigger,
            "after": Deadline,
            "before_training": bool,
            "priority": int,
            "ranks": Literal["all", "main"],
        },
    ),
}


def default_chain(model_class: type) -> type | None:
    """Return the chain of the nearest base class, since one family's models extend another's."""
    chains = (f.default_chains.get(base) for base in model_class.__mro__ for f in FAMILIES)
    return next(filter(None, chains), None)


def family_of(model: object) -> Family | None:
    """Return the family of a built-in model, or of a user's subclass of a ChainerCV model."""
    chain = default_chain(type(model))
    return next((f for f in FAMILIES if chain in f.default_chains.values()), None)


def family_named(model_type: str) -> Family | None:
    return next((family for family in FAMILIES if model_type in family.models), None)
