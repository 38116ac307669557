import json
import shutil
import sys
from pathlib import Path

import chainer
import numpy as np
import pytest
from chainercv.datasets import voc_bbox_label_names

from chainer_det import load_detector
from chainer_det.builder.datasets import build_data
from chainer_det.config.components import instantiate
from chainer_det.data.separation import Guard
from chainer_det.runtime.world import Alone
from chainer_det.schema import KeysToScore, checked, load_config, load_unchecked
from chainer_det.training.timing.schedules import settings_of
from chainer_det.training.timing.timeline import Timeline
from tests import user_code
from tests.support import (
    ROOT,
    arrays,
    assert_same_arrays,
    build,
    experiment,
    needs_mpi,
    run_tool,
    write,
)

CLASSIFIER = """\
stop_trigger: [6, iteration]
max_workspace_size: 256000000
dataset:
  train: {module: project, name: Points, batchsize: 4, args: {noisy: no}}
  valid: {file: project.py, name: Points, batchsize: 3, args: {n: 10, seed: 1}}
model: {module: project, name: MLP, args: {n_units: 6, comm: null}}
loss: {module: chainer.links, name: Classifier, args: }
optimizer:
  method: MomentumSGD
  args: {lr: 0.1}
  weight_decay: 0.001
  lr_drop_ratio: 0.1
  lr_drop_triggers: {points: [2, 4], unit: iteration}
updater_creator: {file: project.py, name: create_updater}
trainer_extension:
  - LogReport: {trigger: [1, iteration]}
  - observe_lr: {trigger: [1, iteration]}
  - dump_graph: {root_name: main/loss, out_name: graph.dot}
  - Evaluator: {module: chainer.training.extensions, name: Evaluator, trigger: [3, iteration], prefix: val}
  - Evaluator: {file: project.py, name: create_evaluator, trigger: [3, iteration], prefix: own}
  - PlotReport: {y_keys: [main/loss], x_key: iteration, file_name: loss.png, trigger: [6, iteration]}
  - PrintReport: {entries: [iteration, main/loss], trigger: [1, iteration]}
  - ProgressBar: {update_interval: 10, trigger: [10, iteration]}
  - snapshot: {filename: "trainer_{.updater.iteration}", trigger: [2, iteration]}
  - ParameterStatistics: {links: [out, ""], trigger: [3, iteration], prefix: stats}
  - custom: {module: project, name: Counter, args: {step: 5}}
"""

DETECTOR = """\
stop_trigger: [4, iteration]
dataset:
  train: {file: project.py, name: Pictures, batchsize: 2, args: {split: a, length: 6, encoded: yes}}
  valid: {file: project.py, name: Pictures, batchsize: 2, args: {split: b, length: 3}}
model: {file: project.py, name: detector}
loss: {file: project.py, name: MultiboxLoss, args: {k: 3}}
optimizer: {method: Adam, args: {alpha: 0.01}, lr_drop_poly_power: 0.9}
updater_creator: {module: chainer.training, name: StandardUpdater}
trainer_extension:
  - LogReport: {trigger: [2, iteration]}
  - snapshot: {filename: "trainer_{.updater.iteration}", trigger: [2, iteration]}
  - Evaluator:
      {module: chainercv.extensions, name: DetectionVOCEvaluator, trigger: [2, iteration], prefix: val}
"""

YOLO = """\
mode: Train
end_trigger: [4, iteration]
results: out/yolo
gpus: []
model:
  module: project
  name: Yolo
  architecture: {k: 3}
  pretrained_model: {path: , download: }
dataset:
  train: {module: project, name: Pictures, args: {split: a, length: 4}}
  train2: {module: project, name: Pictures, args: {split: b, length: 3}}
  valid: {module: project, name: Pictures, args: {split: c, length: 3}}
iterator: {name: MultiprocessIterator, train_batchsize: 4, test_batchsize: 2, args: {n_processes: 1}}
updater: {name: StandardUpdater}
optimizer:
  name: MomentumSGD
  args: {lr: 0.001}
  hook: {WeightDecay: 0.0005, GradientClipping: 5.0}
extension:
  Evaluator: {module: chainercv.extensions, name: DetectionVOCEvaluator, trigger: [2.9, iteration]}
  snapshot: {trigger: [2, iteration]}
  snapshot_object: {trigger: [2, iteration], args: {method: best, name: validation/main/map}}
  LogReport: {trigger: [1, iteration]}
  observe_lr:
  PrintReport:
    trigger: [1, iteration]
    name: iteration
      main/loss
  DarknetLRScheduler:
    args: {attr: lr, rate: 0.1, step_trigger: [40000, 60000]}
"""


@pytest.fixture(autouse=True)
def project(monkeypatch):
    shutil.copy(ROOT / "tests" / "user_code.py", "project.py")
    write("datasets/__init__.py", "")
    write("datasets/transform.py", "from project import Transform")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("project", "datasets", "datasets.transform"):
        sys.modules.pop(name, None)


def log_of(path):
    entries = json.loads(Path(path).read_text())
    return [{key: value for key, value in e.items() if "time" not in key} for e in entries]


def test_a_classifier_of_chainercmd(cli):
    printed = cli("train", write("old.yml", CLASSIFIER), "--gpus", "-1")
    assert "warning" not in printed.err
    (run,) = Path("results").glob("old_????-??-??_??-??-??_0")
    names = {"old_0.yml", "log_0", "project.py", "train_project.py", "valid_project.py"}
    assert names | {"graph.dot", "loss.png", "trainer_4"} <= {file.name for file in run.iterdir()}
    log = log_of(run / "log_0")
    assert [e["lr"] for e in log] == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert log[-1]["total"] == 30 and "stats/out/W/data/mean" in log[-1]
    assert {"val/main/accuracy", "own/main/accuracy"} <= log[2].keys()
    scores = json.loads(cli("eval", run, "--json").out)
    assert scores["accuracy"] == pytest.approx(log[-1]["val/main/accuracy"])

    whole = arrays(run / "model.npz")
    cli("train", "old.yml", "--result_dir", run, "--resume", run / "trainer_4")
    assert log_of(run / "log_1") == log and (run / "old_1.yml").read_text() == CLASSIFIER
    assert (run / "trainer_4.bak").read_bytes() == (run / "trainer_4").read_bytes()
    assert_same_arrays(arrays(run / "model.npz"), whole)


@pytest.mark.parametrize(
    ("text", "log", "snapshot", "key"),
    [
        (DETECTOR, "log_0", "trainer_2", "val/main/map"),
        (YOLO, "log", "snapshot_iter_2", "validation/main/map"),
    ],
    ids=["a", "b"],
)
def test_a_detector_trains_resumes_is_scored_and_converts(cli, text, log, snapshot, key):
    cli("train", write("old.yml", text))
    (run,) = [file.parent for file in Path().glob("*/*/run.json")]
    assert [e["iteration"] for e in log_of(run / log) if key in e] == [2, 4]
    scores = json.loads(cli("eval", run, "--json").out)
    assert scores["map"] == pytest.approx(log_of(run / log)[-1][key], abs=1e-6)

    cli("train", "old.yml", "out=resumed", "--resume", run / snapshot)
    assert log_of(f"resumed/{log}") == log_of(run / log)
    cli("train", write("new.yaml", cli("convert", "old.yml").out), "out=converted")
    for other in ("resumed", "converted"):
        assert_same_arrays(arrays(f"{other}/model.npz"), arrays(run / "model.npz"))


def test_yolo_v2s_result_folder(cli):
    cli("train", write("config.yaml", YOLO))
    assert Path("out/yolo/config_0.yaml").read_text() == YOLO and Path("out/yolo/yolov2_2").exists()
    assert "validation/main/ap/aeroplane" in log_of("out/yolo/log")[-1]


@needs_mpi
def test_chainercmd_on_two_ranks_has_a_batch_for_each(cli):
    write("old.yml", CLASSIFIER)
    cli("train", "old.yml", "dataset.train.batchsize=8", "out=one")
    output = run_tool("train", "old.yml", "--communicator", "single_node", "out=two", ranks=2)
    assert (
        output.count("left out under MPI") == 1
        and "comm: $comm" in Path("two/config.yaml").read_text()
    )
    assert_same_arrays(arrays("one/model.npz"), arrays("two/model.npz"), 1e-5)
    for key in ("val/main/loss", "own/main/loss"):
        assert log_of("two/log_0")[-1][key] == pytest.approx(log_of("one/log_0")[-1][key], 1e-4)


def rates(text, overrides, iterations):
    trainer = build(*overrides, config=write("old.yml", text))
    (setting,) = settings_of(trainer.updater.get_optimizer("main")).values()
    return [setting.value(Timeline.of(trainer), t) for t in iterations]


def test_the_old_polynomial_values():
    found = rates(DETECTOR, ["stop_trigger=[90000,iteration]"], [0, 1, 22500, 45000, 90000, 90001])
    assert found == pytest.approx([0.01, 0.0099999, 0.0077188951, 0.0053588673, 0, 0], 1e-8)
    # 6 images in batches of 4: an epoch is 1.5 iterations.
    found = rates(DETECTOR, ["stop_trigger=[3,epoch]", "dataset.train.batchsize=4"], [4])
    assert found == pytest.approx([0.01 * (1 - 4 / 4.5) ** 0.9])


def test_the_old_darknet_values():
    found = rates(YOLO, [], [0, 1, 500, 1000, 39999, 40000, 60000])
    np.testing.assert_allclose(found, [0, 1e-15, 6.25e-5, 1e-3, 1e-3, 1e-4, 1e-5])
    limited = ["extension.DarknetLRScheduler.args={target: 5e-5, step_trigger: [9, 2000, 3000]}"]
    np.testing.assert_allclose(
        rates(YOLO, limited, [1, 1000, 2000, 3000]), [1e-15, 1e-3, 1e-4, 5e-5]
    )


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (CLASSIFIER, "{lr: 0.1}", "{lr: fast}", "old.yml:10: optimizer.lr: expected a number"),
        (CLASSIFIER, "MomentumSGD", "MomentumSDG", "old.yml:9: optimizer.type: unknown type"),
        (CLASSIFIER, "n_units", "units", "old.yml:6: model.units: unknown argument"),
        (CLASSIFIER, "name: MLP", "name: MPL", "old.yml:6: model"),
        (CLASSIFIER, "batchsize: 4, ", "", "old.yml:4: dataset.train: the key `batchsize` is"),
        (YOLO, "mode: Train", "mode: Test", "old.yml:1: mode: a Test config"),
        (YOLO, "gpus: []", "version: 2", "datasets.v3_transform"),
        (YOLO, "rate: 0.1", "rate: -1", "old.yml:31: extensions.DarknetLRScheduler.rate: must be"),
    ],
    ids=range(8),
)
def test_errors_point_at_the_original_line(cli, text, old, new, message):
    assert message in cli("train", write("old.yml", text.replace(old, new)), status=2).err


def test_unknown_keys_and_extensions_are_warned_of(cli):
    text = CLASSIFIER.replace("weight_decay", "weight_decai") + "  - Tweet: {to: all}\n"
    warnings = cli("check", write("old.yml", text)).err
    assert "old.yml:11: optimizer.weight_decai: unknown, and ignored; did you mean" in warnings
    assert "old.yml:27: trainer_extension.11.Tweet: unknown extension" in warnings


def test_several_gpus_are_answered_with_an_mpiexec_line(cli):
    line = "CUDA_VISIBLE_DEVICES=1,3 mpiexec -n 2 chainer-det train old.yml"
    assert (
        f"{line} --gpu" in cli("train", write("old.yml", CLASSIFIER), "--gpus", 1, 3, status=2).err
    )
    parallel = YOLO.replace("[]", "[1, 3]").replace("StandardUpdater", "ParallelUpdater")
    assert line in cli("train", write("old.yml", parallel), status=2).err


def stock_run(optimizer):
    chain = chainer.links.Classifier(user_code.MLP(6))
    iterator = chainer.iterators.SerialIterator(user_code.Points(), 4, shuffle=False)
    updater = chainer.training.StandardUpdater(iterator, optimizer.setup(chain))
    trainer = chainer.training.Trainer(updater, (11, "iteration"), "stock")
    trainer.extend(chainer.training.extensions.LogReport(trigger=(1, "iteration")))
    trainer.extend(chainer.training.extensions.snapshot(), trigger=(8, "iteration"))
    trainer.run()
    return chain.predictor


def test_a_stock_snapshot_goes_on_as_stock_chainer_would(cli):
    model = stock_run(chainer.optimizers.MomentumSGD(0.1))
    with open("stock/snapshot_iter_8", "rb+") as file:
        content = dict(np.load(file, allow_pickle=True)) | {"trap": np.array(Trap())}
        file.seek(0)
        np.savez(file, **content)
    settings = ["stop_trigger=[11,iteration]", "optimizer.weight_decay=0", "data.shuffle=false"]
    settings += ["optimizer.lr_drop_ratio=1", "out=run"]
    printed = cli(
        "train", write("old.yml", CLASSIFIER), *settings, "--resume", "stock/snapshot_iter_8"
    )
    assert "could not be restored" in printed.err and not Path("sprung").exists()
    np.testing.assert_allclose(arrays("run/model.npz")["out/W"], model.out.W.array, 1e-5)
    assert [e["iteration"] for e in log_of("run/log_0")] == list(range(1, 12))


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_a_stock_snapshot_of_another_optimizer_is_refused(cli):
    stock_run(chainer.optimizers.Adam())
    resume = ("--resume", "stock/snapshot_iter_8")
    printed = cli("train", write("old.yml", CLASSIFIER), *resume, status=2)
    assert "state that the optimizer keeps" in printed.err


def test_convert_replaces_only_its_own_unchanged_file(cli):
    write("old.yml", YOLO)
    assert "old.yml exists" in cli("convert", "old.yml", "--out", "old.yml", status=2).err
    for ranks in (1, 2):
        cli("convert", "old.yml", "--out", "new.yaml", "--ranks", ranks)
    edited = write("new.yaml", Path("new.yaml").read_text() + "# Mine.\n").read_text()
    cli("convert", "old.yml", "--out", "new.yaml", status=2)
    assert (Path("new.yaml").read_text(), Path("old.yml").read_text()) == (edited, YOLO)


def test_check_takes_the_legacy_flags_and_overrides_may_follow_gpus(cli):
    write("old.yml", CLASSIFIER)
    flags = ("--communicator", "single_node", "--result_dir", ".", "--gpus", "-1")
    assert "train: 9 examples" in cli("check", *flags, "old.yml", "dataset.train.args.n=9").out
    assert "several GPUs" in cli("check", "old.yml", "--gpus", 0, 1, "seed=1", status=2).err


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["extension.Evaluator.args.label_names=[a,b,c,d,e]"], list("abcde")),
        (["model.architecture.n_classes=20"], list(voc_bbox_label_names)),
        (["model.architecture.n_classes=5"], []),
    ],
)
def test_a_yolo_run_keeps_the_class_names_of_its_evaluator(overrides, expected):
    config = load_config(write("old.yml", YOLO), overrides)
    assert list(build_data(config, Alone()).label_names) == expected


TEST_MODE = """\
mode: Test
results: out
gpus: []
model:
  module: project
  name: Yolo
  architecture: {k: 3, n_classes: 20}
  pretrained_model: {path: final.npz, download: }
"""


def test_a_test_config_gives_its_model_weights_and_test_data(caplog):
    config = checked(load_unchecked(write("old.yml", TEST_MODE)), KeysToScore)
    assert config["weights"] == "final.npz" and not caplog.text
    assert isinstance(instantiate(config["model"], {}), chainer.Link)
    assert tuple(config["data"]["classes"]) == voc_bbox_label_names
    assert (config["data"]["test"]["year"], config["data"]["test"]["split"]) == ("2007", "test")

    own = "dataset: {test: {module: project, name: Pictures, args: {split: t, length: 2}}}"
    config = checked(
        load_unchecked(write("old.yml", TEST_MODE + own), ["device=auto"]), KeysToScore
    )
    assert len(build_data(config, Alone(), guard=Guard(trains=False)).datasets["test"]) == 2
    tree = load_unchecked(write("old.yml", TEST_MODE), ["model.architecture.n_classes=80"])
    assert tree["data"]["test"] is None and tree["data"]["classes"] is None


def test_a_model_from_a_package_of_the_project_predicts_after_a_move(cli, monkeypatch):
    write("old/nets/__init__.py", "")
    write("old/nets/late.py", "from helpers import detector")
    write(
        "old/nets/ssd.py",
        "import helpers\ndef make():\n from .late import detector as d\n return d()",
    )
    write("old/unused.py", "")
    shutil.copy("project.py", "old/helpers.py")
    path, home = list(sys.path), Path.cwd()

    def forget_the_project():
        sys.path[:] = path
        for name in ("nets", "nets.late", "nets.ssd", "helpers"):
            sys.modules.pop(name, None)

    monkeypatch.chdir("old")
    experiment()
    cli("train", "exp.yaml", "model={type: nets.ssd.make}", "stop=[1,iteration]", "out=run")
    monkeypatch.chdir(home)
    image = [np.full((3, 64, 64), 99, "f")]
    shutil.move("old/run", "moved")
    shutil.rmtree("old")
    forget_the_project()
    copies = {str(file.relative_to("moved/sources")) for file in Path("moved").rglob("*.py")}
    assert copies == {"helpers.py", "nets/__init__.py", "nets/late.py", "nets/ssd.py"}
    assert len(load_detector("moved").predict(image)[0]) == 1
    # A new run from the copies has them too.
    cli("train", "moved/config.yaml", "out=again")
    assert Path("again/sources/nets/late.py").is_file()
    forget_the_project()
