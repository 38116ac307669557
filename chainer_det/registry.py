"""The built-in components: one literal table for each place in a config that takes them."""

from collections.abc import Sequence
from typing import Any, Literal

from chainer import optimizer_hooks, optimizers
from chainercv.links.model.ssd import GradientScaling

from chainer_det import data
from chainer_det.config.components import Entry, Slot
from chainer_det.config.kinds import Count, NonNegative, Positive, Share
from chainer_det.data.augment import colour, geometry, mixing
from chainer_det.data.splits import Holdout
from chainer_det.models import adapters
from chainer_det.models.backbones import resnet, tiny
from chainer_det.models.faster_rcnn import pyramid, vgg
from chainer_det.models.faster_rcnn.train_chain import FasterRCNNTrainChain, FPNTrainChain
from chainer_det.models.ssd import network as ssd
from chainer_det.models.ssd.train_chain import SSDTrainChain
from chainer_det.training import (
    evaluators,
    observers,
    reports,
    schedules,
    snapshots,
    trackers,
    triggers,
)
from chainer_det.training.log_report import LogReport
from chainer_det.training.timeline import Deadline
from chainer_det.training.updater import StandardUpdater
from chainer_det.training.validation_loss import Evaluator

_OPTIMIZER_KINDS = {
    **dict.fromkeys(("lr", "alpha", "eps", "eta", "weight_decay_rate"), NonNegative),
    **dict.fromkeys(("momentum", "beta", "beta1", "beta2", "rho"), Share),
}


def _optimizer(target: Any, **aliases: str) -> Entry:
    return Entry(target, _OPTIMIZER_KINDS, aliases)


def _on_validation_data(target: Any, ranks: str) -> Entry:
    return Entry(target, wiring={"dataset": "valid"}, ranks=ranks)


# The builder replaces `auto` with what suits the data.
_AUTO = Literal["auto"]
_SSD_KINDS = {
    **dict.fromkeys(("insize", "min_stride"), Count | _AUTO),
    "anchor_size": Positive | _AUTO,
    "aspect_ratios": Sequence[Positive] | _AUTO,
}
_FASTER_RCNN_KINDS = dict.fromkeys(
    ("min_size", "max_size", "min_stride", "anchor_size"), Count | _AUTO
)

MODELS = {
    "SSD": Entry(ssd.SSD, _SSD_KINDS),
    "SSD300": Entry(ssd.SSD300),
    "SSD512": Entry(ssd.SSD512),
    "FasterRCNN": Entry(pyramid.FasterRCNN, _FASTER_RCNN_KINDS),
    "FasterRCNNVGG16": Entry(vgg.FasterRCNNVGG16),
    "FasterRCNNFPNResNet50": Entry(pyramid.FasterRCNNFPNResNet50),
    "FasterRCNNFPNResNet101": Entry(pyramid.FasterRCNNFPNResNet101),
}

BACKBONES = {
    "Tiny": Entry(tiny.Tiny),
    "ResNet18": Entry(resnet.ResNet18),
    "ResNet34": Entry(resnet.ResNet34),
    "ResNet50": Entry(resnet.ResNet50),
}

TRAIN_CHAINS = {
    "SSDTrainChain": Entry(SSDTrainChain),
    "FasterRCNNTrainChain": Entry(FasterRCNNTrainChain),
    "FPNTrainChain": Entry(FPNTrainChain),
    "OwnLoss": Entry(adapters.own_loss),
}

DATASETS = {
    "VOC": Entry(data.VOC),
    "COCO": Entry(data.COCO),
    "YOLO": Entry(data.YOLO),
    "CSV": Entry(data.CSV),
    "EpicKitchens": Entry(data.EpicKitchens),
    "DeepFashion": Entry(data.DeepFashion),
    "Shapes": Entry(data.Shapes),
    "Holdout": Entry(Holdout),
}

AUGMENTATIONS = {
    "RandomDistort": Entry(colour.RandomDistort),
    "RandomExpand": Entry(geometry.RandomExpand),
    "RandomIoUCrop": Entry(geometry.RandomIoUCrop),
    "RandomFlip": Entry(geometry.RandomFlip),
    "RandomRotate90": Entry(geometry.RandomRotate90),
    "ScaleJitter": Entry(geometry.ScaleJitter),
    "PadAndCrop": Entry(geometry.PadAndCrop),
    "PCALighting": Entry(colour.PCALighting),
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
    "AMSGrad": _optimizer(optimizers.AMSGrad, lr="alpha"),
    "AdaBound": _optimizer(optimizers.AdaBound, lr="alpha"),
    "AMSBound": _optimizer(optimizers.AMSBound, lr="alpha"),
    "AdaDelta": _optimizer(optimizers.AdaDelta),
    "AdaGrad": _optimizer(optimizers.AdaGrad),
    "MSVAG": _optimizer(optimizers.MSVAG),
    "RMSprop": _optimizer(optimizers.RMSprop),
    "RMSpropGraves": _optimizer(optimizers.RMSpropGraves),
    "SMORMS3": _optimizer(optimizers.SMORMS3),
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
    "DetectionVOCEvaluator": _on_validation_data(evaluators.DetectionVOCEvaluator, "all"),
    "DetectionCOCOEvaluator": _on_validation_data(evaluators.DetectionCOCOEvaluator, "all"),
    "Evaluator": _on_validation_data(Evaluator, "all"),
    "DetectionPictures": _on_validation_data(evaluators.DetectionPictures, "main"),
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
    "snapshot": Entry(snapshots.Snapshot, ranks="main"),
    "snapshot_object": Entry(snapshots.SnapshotObject, wiring={"target": "model"}, ranks="main"),
    "BestModel": Entry(snapshots.BestModel, ranks="main"),
}

_CLASSES = ("comm", "n_fg_class", "label_names")
_TRAINING = (*_CLASSES, "model", "train_chain", "optimizer", "device", "device_id", "devices")
_DATA = ("train", "valid", "test", "valid_iterator", "valid_batch_size")

SLOTS = {
    "model": Slot(MODELS, _CLASSES),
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
        (*_TRAINING, *_DATA, "predictor", "run"),
        {
            "trigger": triggers.Trigger,
            "call_on": triggers.Trigger,
            "after": Deadline,
            "before_training": bool,
            "priority": int,
            "ranks": Literal["all", "main"],
        },
    ),
}
