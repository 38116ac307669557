"""The tracker and the counters, on generated tracks."""

from collections import Counter

import numpy as np
import pytest

from chainer_det import LineCounter, Tracker, ZoneCounter
from chainer_det.data.frames import Frame
from chainer_det.errors import UserError
from chainer_det.inference.result import DetectionResult
from chainer_det.inference.tracking import tracked
from chainer_det.structures.samples import Prediction
from chainer_det.structures.threshold import Threshold
from tests.inference.scenes import HEIGHT, WIDTH, detected, idf1, walkers

NAMES, BLANK = ["person", "dog"], np.zeros((HEIGHT, WIDTH, 3), np.uint8)


def results(frames):
    for number, (xyxy, scores, labels) in enumerate(frames):
        found = Prediction.of(xyxy[:, [1, 0, 3, 2]], labels, scores)
        yield DetectionResult(Frame(BLANK, "a.mp4", number, number / 10), found, NAMES, 0.1)


def box(x, y=100, side=40):
    return [x - side / 2, y - side / 2, x + side / 2, y + side / 2]


def ids_of(frames):
    """Each frame is a list of boxes, or the arguments of `update`."""
    tracker = Tracker()
    return [tracker.update(*f if isinstance(f, tuple) else [f]).tolist() for f in frames]


def events_of(counter, path):
    frames = ((np.array([box(*point)]), np.ones(1), np.zeros(1, int)) for point in path)
    events = [
        e
        for result in tracked(results(frames), Tracker(), Threshold(0.5))
        for e in counter.update(result)
    ]
    return events + counter.finish()


@pytest.mark.parametrize("seed", range(3))
def test_crossing_hidden_and_missed_objects_are_counted_exactly(seed):
    truth, tracker = walkers(seed), Tracker()
    # The line lies behind the pillar.
    line, zone = LineCounter([412, 0, 412, HEIGHT]), ZoneCounter([0.2, 0, 0.5, 1])
    shown = list(tracked(results(detected(truth, seed)), tracker, Threshold(0.5)))
    for result in shown:
        line.update(result), zone.update(result)
    assert idf1(truth, [(result.xyxy, result.track_ids) for result in shown]) >= 0.95
    assert tracker.counts == {0: 8, 1: 4}
    kinds = [(NAMES[id % 3 == 0], "right" if id % 2 else "left") for id in range(12)]
    assert line.counts == Counter(kinds)
    assert zone.counts == {("person", "stay"): 8, ("dog", "stay"): 4}


def test_idf1_punishes_a_changed_id():
    truth = np.array([[frame, 0, 0, *box(50)] for frame in range(10)])
    assert idf1(truth, [(truth[:1, 3:], np.array([1 + (i > 5)])) for i in range(10)]) == 0.6


def test_weak_boxes_continue_a_track_and_never_start_one():
    frames = [([box(100 + i), box(300)], [0.9 if i < 3 else 0.2, 0.4]) for i in range(9)]
    assert ids_of(frames) == [[-1, -1]] + [[1, -1]] * 8


def test_an_object_that_moves_further_than_its_size_is_followed():
    assert ids_of([[box(55 * i)] for i in range(8)])[2:] == [[1]] * 6


def test_an_object_that_slows_while_hidden_keeps_its_id():
    frames = [[box(4 * i)] for i in range(20)] + [[]] * 20 + [[box(128 + i)] for i in range(4)]
    assert ids_of(frames)[-1] == [1]


def test_a_track_ends_after_max_lost():
    for gap, id in ((55, 1), (65, 2)):
        assert ids_of([[box(50)]] * 3 + [[]] * gap + [[box(50)]] * 3)[-1] == [id]


def test_a_wavering_class_or_a_second_box_makes_no_second_track():
    wavering = [([box(2 * i)], [0.9], [i % 3 == 2]) for i in range(9)]
    doubled = [([box(2 * i), box(2 * i + 1)], [0.9, 0.8], [0, 1]) for i in range(9)]
    assert ids_of(wavering)[1:] == [[1]] * 8 and ids_of(doubled)[1:] == [[1, -1]] * 8
    assert ids_of([([box(50), box(62)], [0.9, 0.8], ["rider", "horse"])] * 2)[-1] == [1, 2]


def test_skipped_frames_are_allowed_for():
    tracker, numbers = Tracker(), [0, 1, 2, 3, 4, 30, 31, 50]
    steps = zip(numbers, np.diff(numbers, prepend=0))
    assert [tracker.update([box(8 * n)], elapsed=step)[0] for n, step in steps][1:] == [1] * 7


def test_unusable_boxes():
    assert ids_of([[box(50), [9, 9, 9, 9], [np.nan] * 4]] * 2)[-1] == [1, -1, -1]
    for arguments in ([box(1)], [[box(1)], [0.5, 0.5]], [[[50, 50, 20, 20]]]):
        with pytest.raises(UserError):
            Tracker().update(*arguments)


def test_a_box_that_trembles_on_a_border_counts_once():
    path = [(x,) for x in [*range(150, 200, 5), *[197, 203] * 10, *range(200, 250, 5)]]
    for points in ([200, 0, 200, 300], [200, 300, 200, 0]):
        assert [event.kind for event in events_of(LineCounter(points), path)] == ["right"]
    enter, leave = events_of(ZoneCounter([(200, 0), (232, 0), (232, 300), (200, 200)]), path)
    assert (enter.kind, enter.frame, leave.kind, leave.frame) == ("enter", 11, "leave", 36)
    assert leave.seconds == pytest.approx(2.5)


def test_only_a_path_between_the_lines_ends_crosses_it():
    there, aside = [(100, y) for y in range(50, 150, 5)], [(x, 150) for x in range(100, 250, 5)]
    path = there + aside + [(250, y) for y in range(150, 50, -5)]
    assert [event.kind for event in events_of(LineCounter([50, 100, 200, 110]), path)] == ["down"]
    assert [e.kind for e in events_of(LineCounter([50, 100, 300, 110]), path)] == ["down", "up"]


def test_a_track_starts_at_its_own_classs_threshold():
    found = Prediction.of(
        np.float32([[0, 0, 20, 20], [50, 50, 70, 70]]), np.int32([0, 1]), np.float32([0.3, 0.6])
    )
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    frames = (DetectionResult(Frame(pixels, "a.mp4", i), found, ["a", "b"], 0) for i in range(5))
    *_, last = tracked(frames, Tracker(), Threshold(0.5, (0.2, 0.8)))
    assert last.names == ["a"] and last.track_ids[0] >= 0 and last.scores[0] == np.float32(0.3)
