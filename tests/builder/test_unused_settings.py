import pytest

from chainer_det import load_detector
from chainer_det.builder import trainer as building
from chainer_det.errors import UserError
from tests.support import build, classifier, experiment, logged, train, write

CLASSIFIER = [
    "model={type: Classifier, backbone: {type: Tiny, width: 2}, multi_label: true}",
    "extensions=null",
]
OPEN_END = "stop={type: MaxValueTrigger, key: validation/main/map}"
LOSS = "train_chain={type: MultiTaskTrainChain, %s}"


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("yolo", ["data.train.masks=true"], "data.train.masks: has no effect, because this YOLOv3"),
        ("ssd", ["data.valid.masks=true"], "data.valid.masks: has no effect"),
        ("multitask", ["model.segmentation=false", "data.train.masks=true", "model.mask_channels=4"], r"train.masks: has no.*\n.*model.mask_channels: has no"),
        ("multitask", ["model.detection=false", "threshold=0.3", "model.extra_channels=4", LOSS % "k: 2"], r"threshold: .*\n.*extra_channels: .*\n.*train_chain.k: "),
        ("multitask", ["data.train.masks=false"], "mask head would learn nothing"),
        ("multitask", [LOSS % "weighting: learned, split: 0.2"], "split: has no effect, because `weighting` is learned"),
        ("multitask", [LOSS % "period: 5"], "period: has no effect"),
        ("ssd", ["train_chain={type: SSDTrainChain, matching: adaptive, iou_thresh: 0.4}"], "iou_thresh: has no effect"),
        ("ssd", ["model.sizes=[0.1,0.3,0.6,1]", "model.anchor_size=9"], "anchor_size: has no effect"),
        ("ssd", ["parameters.a={match: /multibox}"], "parameters.a: has no effect"),
        ("ssd", [*CLASSIFIER, "threshold=best"], "threshold: has no effect"),
        ("ssd", [*CLASSIFIER, "tiles=32"], "tiles: a classifier sees whole images"),
        ("ssd", [*CLASSIFIER, "extensions={s: {type: ScoreEvaluator, k: 2}}"], "s.k: has no effect"),
        ("ssd", [OPEN_END, "extensions.decay={type: CosineAnnealing}"], "which extensions.decay.until must know"),
        ("ssd", [OPEN_END, "extensions.lr_drop.trigger.unit=run"], "which extensions.lr_drop.trigger must"),
        ("ssd", [OPEN_END, "data.augment=[{type: MixUp, until: [-2, epoch]}]"], r"which data.augment.0.until must"),
    ],
)  # fmt: skip
def test_it_is_refused_by_name(family, settings, message):
    experiment(family)
    with pytest.raises(UserError, match=message):
        build("out=run", *settings)


def test_a_model_without_predict_has_no_threshold():
    classifier()
    with pytest.raises(UserError, match="threshold: has no effect"):
        build("out=run", "threshold=0.5")


def test_a_recipes_values_and_masks_for_the_users_code_pass():
    write(
        "exp.yaml",
        "extends: multitask_resnet18\nmodel: {backbone: {type: Tiny, width: 2}, pretrained: null}",
    )
    write("own.py", "def same():\n    return lambda example: example")
    common = ["data.train={type: Shapes, length: 2, size: 64, masks: true}", "data.workers=0"]
    common += ["stop=[1,iteration]", "extensions=null"]
    train("masks", *common, "model.detection=false")
    train("again", config="masks/config.yaml")
    train("boxes", *common, "model.segmentation=false", "data.augment=[{type: own.py:same}]")
    assert [logged(run, "iteration") for run in ("masks", "again", "boxes")] == [[1]] * 3


def test_a_stored_run_with_such_a_setting_opens_and_resumes(monkeypatch):
    settings = [
        "data.train.masks=true",
        "parameters.a={match: /multibox}",
        "extensions.validation=null",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(building, "refuse_unused", lambda *_: None)
        train("run", *settings, "stop=[1,iteration]")
    assert load_detector("run").label_names
    assert train("run", *settings, "stop=[2,iteration]", resume="latest").updater.iteration == 2
