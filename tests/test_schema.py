from pathlib import Path

import pytest

from chainer_det import build_trainer, load_config
from chainer_det.config.tree import plain
from chainer_det.errors import UserError
from tests.support import experiment, write


def test_all_mistakes_are_reported_together_with_line_and_suggestion():
    write(
        "exp.yaml",
        """\
        extends: quickstart
        sede: 1
        optimizer:
          type: MomentumSGD
          momentun: 0.9
          lr: fast
        model: {backbone: {type: Resnet81}}
        data:
          batch_size: 2.5
          valid: {type: VOC, root: nowhere}
        """,
    )
    with pytest.raises(UserError) as caught:
        load_config("exp.yaml")
    lines = str(caught.value).splitlines()
    assert len(lines) == 6
    for line in (
        "exp.yaml:2: sede: unknown key; did you mean seed?",
        "exp.yaml:5: optimizer.momentun: unknown argument; did you mean momentum?",
        "exp.yaml:6: optimizer.lr: expected a number, got 'fast'",
        "exp.yaml:7: model.backbone.type: unknown type Resnet81; did you mean ResNet18?",
        "exp.yaml:9: data.batch_size: expected a whole number, got 2.5",
        f"exp.yaml:10: data.valid.root: no such file or folder: {Path.cwd() / 'nowhere'}",
    ):
        assert line in lines


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stop=10", r"stop: expected \[a number, iteration or epoch or minute or hour\]"),
        ("stop=[10,epochs]", "did you mean epoch"),
        ("optimizer.lr=-1", "must be 0 or more"),
        ("optimizer.lr=true", "expected a number"),
        ("optimizer={type: Adam, lr: 1, alpha: 2}", "lr and alpha are one setting"),
        ("data.batch_size=0", "must be 1 or more"),
        ("data.train=null", r"data.train: expected .* got nothing"),
        ("data.train={type: VOC}", "the argument `root` is missing"),
        ("data.train={name: VOC}", r"needs a `type` \(not `name`\)"),
        ("data.train={type: VOC, root: ., exiff: ignore}", "did you mean exif"),
        ("data.train={type: VOC, root: '${NO_SUCH}'}", "variable NO_SUCH is not set"),
        ("hooks=[{type: WeightDecay, rate: much}]", "hooks.0.rate: expected a number"),
        ("parameters.a={match: x, frozen: true}", "did you mean freeze"),
        ("device=gpu", "expected auto or cpu or a whole number"),
        ("model.insize=$modle", r"\$modle is not available here"),
        ("model.type=missing.py:Net", "missing.py is neither beside"),
        ("model.type=json.Nothing", "json has no class or function Nothing"),
        ("extensions.mine={type: os.getcwd}", "say where your extension runs"),
    ],
)
def test_mistakes(override, message):
    with pytest.raises(UserError, match=message):
        load_config(experiment(), [override])


def test_yaml_traps_follow_the_type_that_is_asked_for():
    write(
        "exp.yaml",
        """\
        extends: quickstart
        out: 1.10
        stop: [000010, iteration]
        seed: 1e2
        weights: None
        data:
          train: {type: Shapes, split: 2007_000032}
          classes: [no, on, 007, 1, True]
          augment: [{type: RandomFlip, x_random: no, y_random: On}]
        """,
    )
    config = load_config("exp.yaml")
    assert (config["out"], config["stop"], config["seed"]) == ("1.10", [10, "iteration"], 100)
    assert config["weights"] is None
    assert config["data"]["train"]["split"] == "2007_000032"
    assert config["data"]["classes"] == ["no", "on", "007", "1", "True"]
    assert config["data"]["augment"] == [
        {"type": "RandomFlip", "x_random": False, "y_random": True}
    ]


def test_paths_are_found_beside_the_file_that_wrote_them_and_then_here(monkeypatch):
    for folder in ("base/données", "données", "here", "home/x"):
        Path(folder).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    monkeypatch.setenv("PLACE", "here")
    roots = ", ".join(f"{{type: VOC, root: '{root}'}}" for root in ("données", "${PLACE}", "~/x"))
    write("base/base.yaml", f"extends: quickstart\ndata: {{train: [{roots}]}}")
    config = load_config(write("exp.yaml", "extends: base/base.yaml"))
    found = [node["root"] for node in config["data"]["train"]]
    assert found == [str(Path(name).absolute()) for name in ("base/données", "here", "home/x")]


def test_null_removes_an_extension():
    assert (
        "validation" not in load_config("quickstart", ["extensions.validation=null"])["extensions"]
    )


def test_a_config_edited_in_python_is_checked_again():
    config = load_config(experiment())
    config["optimizer"]["lr"] = 0.5
    assert build_trainer(plain(config)).updater.get_optimizer("main").lr == 0.5
    config["data"]["wrokers"] = 1
    with pytest.raises(UserError, match="did you mean workers"):
        build_trainer(config)
