"""`predict` and `stream` on video, with a model that finds red and green squares."""

import csv
import json
import signal
import threading
import weakref
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from chainer_det import load_detector
from chainer_det.data import Shapes
from chainer_det.data.frames import Frame
from chainer_det.data.video import VideoWriter
from chainer_det.errors import UserError
from chainer_det.inference.result import DetectionResult
from chainer_det.models.ssd.network import SSD
from chainer_det.structures.samples import Prediction
from chainer_det.tasks.image_labels import ImageLabels
from tests.data.test_video import camera, opencv_frames, opencv_video, serving
from tests.support import write

RED, GREEN = Shapes.label_names[:2]


def scene(number):
    """A red square goes right, and a green one left. Frame 9 is lost."""
    pixels = np.zeros((120, 160, 3), np.uint8)
    if number != 9:
        pixels[50:70, 4 * number :][:, :20, 0] = 255
        pixels[90:110, 140 - 4 * number :][:, :20, 1] = 255
    return pixels


def find_squares(self, images):
    found = []
    for image in images:
        x, y, w, h = np.transpose([cv2.boundingRect(np.uint8(image[..., c] > 99)) for c in (0, 1)])
        bbox = np.column_stack([y, x, y + h, x + w]).astype(np.float32)
        found.append(Prediction.of(bbox, np.int32([0, 1]), np.float32([0.9, 0.8])))
    return found


@pytest.fixture(autouse=True)
def clip(monkeypatch):
    monkeypatch.setattr(SSD, "detect", find_squares)
    return opencv_video("a.mkv", [scene(number) for number in range(30)], "FFV1")


def table(path):
    with open(path, encoding="utf-8") as file:
        return [list(row.values()) for row in csv.DictReader(file)]


def rows(folder="predictions"):
    return json.loads(Path(folder, "detections.json").read_text())


def test_tracks_and_counts_reach_every_file(cli, run, clip):
    counters = ["--line", "=door=80,0,80,120", "--zone", "0,0.25,0.25,0.6", "--line", "0,5,9,5"]
    summary = json.loads(cli("predict", run, clip, *counters, "--json").out)
    assert (summary["frames"], summary["tracks"]) == (30, {RED: 1, GREEN: 1})
    assert table(summary["files"]["counts"]) == [
        ["a.mkv", "'=door", RED, "right", "1", ""],
        ["a.mkv", "'=door", GREEN, "left", "1", ""],
        ["a.mkv", "line 2", "", "", "0", ""],
        ["a.mkv", "zone", RED, "stay", "1", "0.6"],
    ]
    assert ["a.mkv", "zone", RED, "leave", "1", "7", "0.7", "0.6"] in table(
        "predictions/events.csv"
    )
    red = [row for row in rows() if row["category_name"] == RED]
    assert [row["track_id"] for row in red] == [-1] + [1] * 28
    assert (red[-1]["frame"], red[-1]["time"]) == (29, 2.9)
    mot = np.loadtxt("predictions/tracks/a.txt", delimiter=",")
    assert len(mot) == 56 and mot[0].tolist() == [2, 1, 4, 50, 20, 20, 0.9, -1, -1, -1]
    drawn = [pixels for pixels, _ in opencv_frames("predictions/a.mp4")]
    assert len(drawn) == 30 and drawn[9][115, 80].min() > 200  # The line is white.
    assert "Found 2 tracks in 30 frames" in cli("predict", run, clip, "--track").out


def test_a_folder_of_frames_is_tracked_in_the_order_of_its_numbers(cli, run):
    Path("in/walk").mkdir(parents=True)
    for number in range(12):
        Image.fromarray(scene(number)).save(f"in/walk/{number}.png")
    cli("predict", run, "in", "--track", "--classes", RED, "--every", 2)
    mot = np.loadtxt("predictions/tracks/walk.txt", delimiter=",")
    assert mot[:, :3].tolist() == [[number + 1, 1, 4 * number] for number in range(2, 12, 2)]
    results = list(load_detector(run).stream("in", track=True))
    assert [Path(result.source).stem for result in results] == list(map(str, range(12)))


def test_a_dataset_has_only_the_chosen_classes(cli, run, clip):
    cli("predict", run, clip, "--classes", GREEN, "--every", 20, "--format", "yolo")
    assert Path("predictions/classes.txt").read_text() == f"{GREEN}\n"
    assert Path("predictions/labels/a_000020.txt").read_text().startswith("0 0.4375")
    assert {row["category_id"] for row in rows()} == {1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--classes sqare", "did you mean square"),
        ("--line 1,2,3", "an x and a y"),
        ("--line a,b,c,d", "expected numbers"),
        ("--line 200,0,200,100", "160 wide and 120 high"),
        ("--zone 5,5,50,5", "needs an area"),
        ("--zone a=0,0,9,9 --line a=0,0,9,9", "two counters"),
        ("--pick 3", "not in a.mkv"),
        ("7", "must be the only input"),
        ("file://a.mkv", "a URL must start with"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(cli, run, clip, arguments, message):
    assert message in cli("predict", run, clip, *arguments.split(), status=2).err
    assert not Path("predictions").exists()


def test_a_stream_that_breaks_off_is_saved_without_its_password(cli, run):
    with serving(camera(20)) as url:
        printed = cli("predict", run, url, "--track", "--json")
    summary = json.loads(printed.out)
    assert summary["frames"] + summary["dropped_frames"] == 20
    (out,) = Path().glob("predictions_2*")
    assert len(list(opencv_frames(out / "stream.mp4"))) == summary["frames"]
    assert "secret" not in printed.all and b"secret" not in (out / "detections.json").read_bytes()


def test_a_signal_ends_a_stream_at_once(cli, run, monkeypatch):
    def signalling(self, images):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGTERM]).start()
        monkeypatch.setattr(SSD, "detect", find_squares)
        return find_squares(self, images)

    monkeypatch.setattr(SSD, "detect", signalling)
    with serving(camera(30, 0, hangs=True)) as url:
        printed = cli("predict", run, url, "--out", "out", status=143)
    assert "broke off" not in printed.err and list(opencv_frames("out/stream.mp4"))


def test_detection_does_not_wait_for_the_encoder(cli, run, clip, monkeypatch):
    second_batch, calls, encode = threading.Event(), [], VideoWriter.write

    def detect(self, images):
        calls.append(None)
        if len(calls) == 2:
            second_batch.set()
        return find_squares(self, images)

    def slow_write(*arguments):
        assert second_batch.wait(10)
        encode(*arguments)

    monkeypatch.setattr(SSD, "detect", detect)
    monkeypatch.setattr(VideoWriter, "write", slow_write)
    cli("predict", run, clip)


def test_no_frame_is_kept_once_it_is_written(cli, run, monkeypatch):
    seen, n_alive = [], []

    def detect(self, images):
        seen.extend(map(weakref.ref, images))
        n_alive.append(sum(image() is not None for image in seen))
        return find_squares(self, images)

    monkeypatch.setattr(SSD, "detect", detect)
    cli("predict", run, opencv_video("long.mkv", [scene(9)] * 100, "FFV1"), "--track")
    assert len(seen) == 100 and max(n_alive) < 40


def test_stream_yields_results_with_times(run, clip):
    detector = load_detector(run)
    results = list(detector.stream(clip, classes=GREEN, every=3, track=True))
    assert [(r.frame, round(r.time, 3)) for r in results] == [(n, n / 10) for n in range(0, 30, 3)]
    box = {"left": 32, "top": 90, "right": 52, "bottom": 110}
    origin = {"source": "a.mkv", "frame": 27, "time": pytest.approx(2.7)}
    found = {"name": GREEN, "label": 1, "score": pytest.approx(0.8), "track_id": 1}
    assert results[-1].to_rows() == [origin | found | box]
    with pytest.raises(UserError, match="not a video"):
        next(detector.stream(write("b.avi", "text")))
    with pytest.raises(UserError, match="`stream` takes videos"):
        detector.detect(clip)


def test_results_are_indexed_filtered_and_iterated(run):
    result = load_detector(run).detect(scene(0))
    assert [one.name for one in result] == [RED, GREEN] and result[-1].xyxy == [140, 90, 160, 110]
    for part in (result[1:], result[[1]], result[result.scores < 0.85], result.filter(GREEN)):
        assert part.names == [GREEN] and part.xyxy.tolist() == [result[1].xyxy]
    assert result.filter(threshold=0.85).names == [RED] and not list(result[[]])
    with pytest.raises(UserError, match="filter"):
        result[result.names == RED]
    with pytest.raises(IndexError):
        result[2]


def test_results_convert_to_supervision(run, clip):
    *_, result = load_detector(run).stream(clip, track=True)
    converted = result.replace(instances=result.instances.replace(age=np.array([7, 8])))
    green = converted.to_supervision()[1]
    assert green.xyxy.tolist() == [[24, 90, 44, 110]] and green.area == 400
    assert (green.class_id, green.tracker_id, green["class_name"], green["age"]) == (1, 2, GREEN, 8)
    assert result[[]].to_supervision().is_empty()


def test_a_classifiers_result_selects_among_its_classes():
    found = Prediction(image_labels=np.float32([0.2, 0.5, 0.3]))
    result = DetectionResult(Frame(scene(0)), found, "abc", 0, [ImageLabels()])
    assert result[0].name == "b" and result[1:].names == result.filter(["a", "c"]).names == [
        "c",
        "a",
    ]
    assert result[:1].to_rows() == [{"name": "b", "label": 1, "score": 0.5}]
