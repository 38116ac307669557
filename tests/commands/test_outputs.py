"""No command replaces a file that it did not write, and none hides a failed write."""

import contextlib
import fcntl
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest

from chainer_det.errors import RunError, UserError
from chainer_det.models.ssd.network import SSD
from chainer_det.outputs import MANIFEST, Outputs
from chainer_det.runtime.signals import STOP_SIGNALS
from chainer_det.tasks.scoring import BATCH_SIZE
from tests.support import blank_image, experiment, train, write


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    train(folder / "run", "stop=[1,iteration]", config=experiment(path=folder / "exp.yaml"))
    return folder / "run"


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


def names(folder):
    """With hidden leftovers, but without manifests."""
    files = (file for file in Path(folder).rglob("*") if file.is_file() and file.name != MANIFEST)
    return sorted(str(file.relative_to(folder)) for file in files)


def rows(folder):
    return json.loads(Path(folder, "detections.json").read_text())


def noise_video(path, n_frames):
    rng = np.random.default_rng(0)
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"mp4v"), 25, (96, 64))
    for _ in range(n_frames):
        writer.write(rng.integers(0, 255, (64, 96, 3), np.uint8))
    writer.release()


@contextlib.contextmanager
def file_size_limit(n_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def during_second_batch(monkeypatch, action):
    predict, calls = SSD.detect, []

    def counted(self, imgs):
        calls.append(None)
        if len(calls) == 2:
            action()
        return predict(self, imgs)

    monkeypatch.setattr(SSD, "detect", counted)


def test_only_a_commands_own_unchanged_files_are_replaced():
    for name in ("same", "edited", "link", "hard"):
        Outputs("eval").write(Path("a", name), b"ours")
    Path("a/edited").write_bytes(b"mine")
    for name, link in (("link", os.symlink), ("hard", os.link)):
        Path("a", name).unlink()
        link(write(name, "ours" if name == "link" else "mine").absolute(), f"a/{name}")
    os.symlink("nowhere", "a/dangling")
    Path("a/folder").mkdir()
    with open(f"a/{MANIFEST}", "a") as manifest:
        manifest.write('\n["cut short by a full di')
    Outputs("eval").write(Path("a/same"), b"newer")
    shutil.move("a", "moved")

    Outputs("eval").claim(Path("moved/same"))
    for name in ("edited", "link", "hard", "dangling", "folder"):
        with pytest.raises(UserError, match="move or delete it"):
            Outputs("eval").claim(Path("moved", name))
    with pytest.raises(UserError):
        Outputs("predict").claim(Path("moved/same"))


def test_a_file_that_appears_during_the_work_is_kept():
    outputs = Outputs("export")
    outputs.claim(Path("a"))
    write("a", "mine")
    with pytest.raises(RunError, match="in the meantime"):
        outputs.write(Path("a"), b"ours")
    assert Path("a").read_text() == "mine" and names(".") == ["a"]


def test_photos_inside_out_are_kept_and_are_inputs(cli, run):
    blank_image("photos/IMG_1.jpg")
    original = blank_image("photos/day2/IMG_1.jpg", 50, 50).read_bytes()
    write("photos/IMG_2.CR2", "raw")
    write("photos/notes.txt", "text")
    for _ in range(2):
        printed = cli("predict", run, "photos", "--out", "photos/day2")
        assert "in 2 images" in printed.out
        assert "IMG_2.CR2" in printed.err and "notes.txt" not in printed.err
        assert Path("photos/day2/IMG_1.jpg").read_bytes() == original
        expected = ["IMG_1.jpg", "IMG_1_2.jpg", "day2/IMG_1.jpg", "detections.json"]
        assert names("photos/day2") == expected


def test_an_earlier_picture_that_is_an_input_is_kept(cli, run):
    blank_image("in/sub/a.png")
    cli("predict", run, "in", "--out", "out")
    cli("predict", run, "in", "out/sub/a.png", "--out", "out")
    assert names("out") == ["a.png", "detections.json", "sub/a.png", "sub/a_2.png"]


def test_names_at_the_length_limit(cli, run):
    stem = "é" * 125 + "x"
    for folder in "ab":
        blank_image(f"{folder}/{stem}.jpg")
    noise_video("clip.mp4", 2)
    os.rename("clip.mp4", b"a/" + b"\xff" * 251 + b".mp4")
    cli("predict", run, "a", "b", "--out", "out")
    expected = ["detections.json", f"{stem}.jpg", "é" * 124 + "_2.jpg", "\udcff" * 251 + ".mp4"]
    assert names("out") == sorted(expected)


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("predict run a.png --out out", "out/detections.json"),
        ("eval run --out out", "out/detections.json"),
        ("eval run --out out", "out/report.html"),
        ("export run --out out/a.onnx", "out/a.onnx"),
    ],
)
def test_a_users_file_or_an_unusable_out_is_refused_before_the_work(cli, run, command, file):
    blank_image("a.png")
    (run / "model.npz").unlink()  # Doing the work would give another error.
    write(file, "[]")
    assert f"{file} exists" in cli(*command.split(), status=2).err
    assert Path(file).read_text() == "[]" and len(names("out")) == 1
    shutil.rmtree("out")
    write("out", "a file")
    assert "out is not a folder" in cli(*command.split(), status=2).err
    too_long = command.replace("--out out", "--out " + "x" * 256)
    assert "name too long" in cli(*too_long.split(), status=2).err


def test_eval_replaces_its_report_until_it_is_edited(cli, run):
    for _ in range(2):
        assert "Wrote run/report.html" in cli("eval", run).out
    edited = Path("run/report.html").read_text().replace("Scores", "My scores")
    Path("run/report.html").write_text(edited)
    assert "Wrote run/report_2.html" in cli("eval", run).out
    assert Path("run/report.html").read_text() == edited


@pytest.mark.parametrize("command", ["predict run a.png --out out", "export run --out out/a.onnx"])
def test_only_the_manifest_makes_a_file_a_commands_own(cli, run, command):
    blank_image("a.png")
    for _ in range(2):
        cli(*command.split())
    Path("out", MANIFEST).unlink()
    assert "move or delete it" in cli(*command.split(), status=2).err


def test_previews_keep_a_users_plot(cli):
    write("look/lr.png", "mine")
    for _ in range(2):
        cli("check", experiment(), "data.train.length=1", "--preview", "look")
        assert names("look") == ["000000_augmented.png", "000000_raw.png", "lr.png", "lr_2.png"]
    assert Path("look/lr.png").read_text() == "mine"


@pytest.mark.parametrize("number", [*STOP_SIGNALS, None])
def test_a_stopped_predict_keeps_what_it_finished(cli, run, monkeypatch, number):
    for i in range(2 * BATCH_SIZE + 1):
        blank_image(f"in/{i:02}.png", 32, 32)
    during_second_batch(monkeypatch, lambda: signal.raise_signal(number) if number else 1 / 0)
    command = ["predict", run, "in", "--out", "out", "--threshold", 0.1]
    before = signal.signal(number or signal.SIGINT, signal.default_int_handler)  # Not ignored.
    printed = cli(*command, status=128 + number if number else 1)
    assert signal.signal(number or signal.SIGINT, before) is signal.default_int_handler
    finished = [f"{i:02}.png" for i in range(2 * BATCH_SIZE if number else BATCH_SIZE)]
    assert names("out") == [*finished, "detections.json"] and "finished" in printed.err
    assert sorted({Path(row["file_name"]).name for row in rows("out")}) == finished
    cli(*command[:-2])
    assert names("out") == [*names("in"), "detections.json"]


def test_a_stopped_video_is_playable_under_another_name(cli, run, monkeypatch):
    noise_video("v.mp4", 3 * BATCH_SIZE)
    during_second_batch(monkeypatch, lambda: signal.raise_signal(signal.SIGTERM))
    cli("predict", run, "v.mp4", "--out", "out", "--threshold", 0.1, status=143)
    assert names("out") == ["detections.json", "v_unfinished.mp4"]
    assert {row["frame"] for row in rows("out")} == set(range(2 * BATCH_SIZE))
    assert cv2.VideoCapture("out/v_unfinished.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 2 * BATCH_SIZE
    cli("predict", run, "v.mp4", "--out", "out")
    assert names("out") == ["detections.json", "v.mp4"]


def test_a_video_that_does_not_fit_is_an_error(cli, run):
    noise_video("v.mp4", 20)
    cli("predict", run, "v.mp4", "--out", "out", "--threshold", 1)
    whole = Path("out/v.mp4").read_bytes()
    with file_size_limit(len(whole) // 2):
        printed = cli("predict", run, "v.mp4", "--out", "out", "--threshold", 1, status=1)
    assert printed.err.startswith("error: cannot write out/v.mp4: File too large")
    assert names("out") == ["detections.json", "v.mp4"] and Path("out/v.mp4").read_bytes() == whole


def test_rows_that_do_not_fit_leave_a_valid_file(cli, run):
    for i in range(6):
        blank_image(f"in/{i}.png", 32, 32)
    cli("predict", run, "in", "--out", "whole", "--threshold", 0.1)
    with file_size_limit(Path("whole/detections.json").stat().st_size):
        printed = cli("predict", run, "in", "--out", "out", "--threshold", 0.1, status=1)
    assert "cannot write out/detections.json" in printed.err
    kept = {f"in/{name}" for name in names("out")[:-1]}
    assert kept and rows("out") == [row for row in rows("whole") if row["file_name"] in kept]


def test_two_predictions_do_not_share_a_folder(cli, run):
    Path("out").mkdir()
    descriptor = os.open("out", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    printed = cli("predict", run, blank_image("a.png"), "--out", "out", status=2)
    os.close(descriptor)
    assert "another `predict`" in printed.err


def test_predict_reads_images_by_the_runs_own_rule(cli):
    train("run", "stop=[1,iteration]", "data.pixel_range=[0, 2000]")
    cv2.imwrite("deep.png", np.tile(np.array([0, 400, 2000, 60000], np.uint16), (4, 1)))
    cli("predict", "run", "deep.png", "--out", "out", "--threshold", 1)
    assert cv2.imread("out/deep.png")[0, :, 0].tolist() == [0, 51, 255, 255]
