"""A config and a file of weights stand in for a run folder."""

import random
import shutil

import chainer
import numpy as np
import pytest

from chainer_det import build_trainer, load_config, load_detector
from chainer_det.data import Shapes
from chainer_det.errors import UserError
from chainer_det.inference.weights import Weights
from chainer_det.models.weights.npz import arrays_of
from tests import user_code
from tests.support import MODELS, assert_same_arrays, blank_image, experiment, train, write

MODEL = f"model: {MODELS['ssd']}\n"


@pytest.mark.parametrize(
    ("file", "rest", "names"),
    [
        ("run/model.npz", "", Shapes.label_names),
        ("run/snapshot_iter_2", "data: {train: {type: VOC, root: gone}}", Shapes.label_names),
        ("stock.npz", "data: {classes: [a, b, c, d, e]}", "abcde"),
        ("stock.npz", "data: {train: {type: Shapes, length: 2, size: 64}}", Shapes.label_names),
    ],
)
def test_a_config_with_weights_gives_the_runs_model(run, file, rest, names):
    expected = load_detector(run).model
    chainer.serializers.save_npz("stock.npz", expected)
    given = load_detector(write("model.yaml", MODEL + rest), file)
    own = load_detector(write("own.yaml", f"{MODEL}weights: {file}\n{rest}"))
    for detector in (given, own):
        assert detector.label_names == tuple(names)
        assert_same_arrays(arrays_of(detector.model), arrays_of(expected))


def test_what_is_no_whole_detector_is_refused(run):
    config, arrays = write("model.yaml", MODEL), arrays_of(load_detector(run).model)
    np.savez("stock.npz", **arrays)
    np.savez("trunk.npz", **{k: a for k, a in arrays.items() if k.startswith("extractor/")})
    named = write("named.yaml", MODEL + "data: {classes: [a, b, c, d, e]}")
    for arguments, message in (
        ([config], "--weights FILE"),
        (["ssd_resnet18"], "only a backbone"),
        ([config, "stock.npz"], "give data.classes"),
        ([named, "trunk.npz"], "left as initialised: multibox"),
        (["stock.npz"], "give its CONFIG"),
    ):
        with pytest.raises(UserError, match=message):
            load_detector(*arguments)


def test_auto_settings_come_from_the_run_or_the_data():
    config = experiment("anchor_free")
    config.write_text(config.read_text() + "tiles: auto\n")
    train("run", "stop=[1,iteration]", "extensions=null")
    shutil.copy("run/model.npz", "copy.npz")
    for weights in ("run/model.npz", "copy.npz"):
        assert load_detector(config, weights).tiles == load_detector("run").tiles
    np.savez("bare.npz", **np.load("copy.npz"))
    with pytest.raises(UserError, match=r"model\.insize.* at `auto`"):
        load_detector("finetune", "bare.npz")


def test_an_own_model_draws_as_in_training_and_the_callers_generators_are_kept():
    source = """\
        import chainer
        import numpy as np

        class Projected(chainer.links.Linear):
            def __init__(self):
                super().__init__(4, 2)
                self.unsaved = np.random.normal(size=4)
        """
    write("mine.py", source)
    config = """\
        {stop: [1, iteration], seed: 7, device: cpu, out: run, optimizer: {type: SGD},
         model: {type: "mine.py:Projected"},
         train_chain: {type: chainer.links.Classifier, predictor: $model},
         data: {train: {type: Shapes, length: 4, size: 64}, workers: 0}}
        """
    trainer = build_trainer(load_config(write("exp.yaml", config)))
    trained = trainer.updater.get_optimizer("main").target.predictor
    chainer.serializers.save_npz("run/model.npz", trained)
    random.seed(1)
    np.random.seed(1)
    assert load_detector("run").model.unsaved.tolist() == trained.unsaved.tolist()
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(1).rand()


def test_published_files_are_known_by_name():
    assert Weights("ssd300_voc0712_converted_2017_06_06.npz").published_names()[0] == "aeroplane"
    assert len(Weights("darknet/yolov3.weights").published_names()) == 80
    assert Weights("my_coco_run.npz").published_names() is None


def test_a_legacy_test_config_predicts(cli):
    shutil.copy(user_code.__file__, "old_project.py")
    model = user_code.Yolo({"k": 3}, {"path": None, "download": None})
    model.predict([np.zeros((3, 64, 64), np.float32)])
    chainer.serializers.save_npz("final.npz", model)
    config = """\
        mode: Test
        model:
          module: old_project
          name: Yolo
          architecture: {k: 3, n_classes: 20}
          pretrained_model: {path: final.npz, download: }
        """
    cli("predict", write("old.yml", config), blank_image("a.png"), "--out", "out")
    detector = load_detector("old.yml")
    assert detector.label_names[0] == "aeroplane"
    assert_same_arrays(arrays_of(detector.model), arrays_of(model))
