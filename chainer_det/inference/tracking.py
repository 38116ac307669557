"""Follows objects from frame to frame by the motion of their boxes.

The method is ByteTrack's: a Kalman filter predicts each track, sure boxes are matched first, and
weak boxes can only continue a track. Two steps are added. A new track may find its second box by
distance, for objects that move further than their size. And a new track that appears where a lost
one is expected takes over its id.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from chainer_det.errors import UserError
from chainer_det.inference.result import DetectionResult
from chainer_det.structures.boxes import Array, paired_ious
from chainer_det.structures.threshold import Threshold

NO_TRACK = -1
WEAK_SHARE = 0.2  # Boxes down to this share of the threshold may continue a track.

# The filter's standard deviations, in box sizes and frames.
_BOX_NOISE, _DRIFT, _ACCELERATION, _FIRST_SPEED = 0.06, 0.04, 0.004, 0.4
_SIZE_GAIN = 0.5  # The share of a change in size that a track follows at once.
_SURE_IOU, _WEAK_IOU, _OTHER_CLASS_IOU, _DUPLICATE_IOU = 0.2, 0.5, 0.6, 0.8
_MAX_JUMP, _MAX_DETOUR = 2.0, 1.0  # In box sizes: for a second box, and for a lost track.
_MAX_SIZE_RATIO = 1.6


class _Track:
    """One object, with a constant-velocity Kalman filter for its centre.

    The covariance of position and speed is in box sizes, so one matrix serves both axes.
    """

    def __init__(self, box: Array) -> None:
        self.id = NO_TRACK
        self.centre, self.size = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
        self.velocity = np.zeros(2)
        self.covariance = np.diag([_BOX_NOISE**2, _FIRST_SPEED**2])
        self.votes: dict[int, float] = {}  # The sum of the scores of each class.
        self.n_boxes = self.hits = self.n_missed = 0
        self.unseen_for = self.age = 0.0  # In frames.

    @property
    def label(self) -> int:
        return max(self.votes, key=self.votes.__getitem__)

    @property
    def box(self) -> Array:
        return np.concatenate([self.centre - self.size / 2, self.centre + self.size / 2])

    def predict(self, elapsed: float) -> None:
        motion = np.array([[1, elapsed], [0, 1]])
        noise = np.diag([_DRIFT**2, _ACCELERATION**2]) * elapsed
        self.centre = self.centre + self.velocity * elapsed
        self.covariance = motion @ self.covariance @ motion.T + noise
        self.n_missed += 1
        self.unseen_for += elapsed
        self.age += elapsed

    def correct(self, box: Array) -> None:
        gain = self.covariance[0] / (self.covariance[0, 0] + _BOX_NOISE**2)
        error = (box[:2] + box[2:]) / 2 - self.centre
        self.centre, self.velocity = self.centre + gain[0] * error, self.velocity + gain[1] * error
        self.size = self.size + _SIZE_GAIN * (box[2:] - box[:2] - self.size)
        self.covariance = self.covariance - np.outer(gain, self.covariance[0])
        self.n_missed, self.unseen_for = 0, 0.0


class Tracker:
    """Gives each object of one video an id, counted from 1. Call `update` once a frame.

    Only boxes that reach `threshold` start a track, so pass the weaker ones too. A track gets its
    id after `min_hits` such boxes; one that is halfway from `threshold` to 1 counts twice, unless
    it is the first. A track ends when it has not been seen for `max_lost` frames.
    """

    def __init__(self, threshold: float = 0.5, min_hits: int = 3, max_lost: float = 60) -> None:
        self.threshold, self.min_hits, self.max_lost = threshold, min_hits, max_lost
        self._tracks: list[_Track] = []
        self._ended: Counter[int] = Counter()
        self._last_id = 0

    @property
    def labels(self) -> dict[int, int]:
        """The class of each track that has not ended, by id: the one with the most score so far."""
        return {track.id: track.label for track in self._tracks if track.id != NO_TRACK}

    @property
    def counts(self) -> Counter[int]:
        """The number of tracks so far, by class."""
        return self._ended + Counter(self.labels.values())

    def update(
        self,
        xyxy: ArrayLike,
        scores: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        elapsed: float = 1,
    ) -> Array:
        """Takes the next frame's boxes, even if there are none. Returns an id for each, or -1.

        `xyxy` is (N, 4): left, top, right and bottom. `elapsed` is the number of frames since the
        last call, for a caller that skips some.
        """
        boxes, scores, labels = _checked(xyxy, scores, labels)
        for track in self._tracks:
            track.predict(elapsed)
        owners = self._associate(boxes, scores, labels)
        for i, track in owners.items():
            track.votes[labels[i]] = track.votes.get(labels[i], 0) + scores[i]
            track.n_boxes += 1
        self._confirm([t for t in owners.values() if t.id == NO_TRACK and t.hits >= self.min_hits])
        self._end_lost_tracks()
        return np.array([owners[i].id if i in owners else NO_TRACK for i in range(len(boxes))], int)

    def _associate(self, boxes: Array, scores: Array, labels: Array) -> dict[int, _Track]:
        """Returns the track of each box that continues or starts one, by the box's index."""
        owners: dict[int, _Track] = {}

        def match(tracks: list[_Track], allowed: Array, fit: Callable[..., Array]) -> list[int]:
            tracks = [track for track in tracks if track.n_missed]
            free = [i for i in np.flatnonzero(allowed).tolist() if i not in owners]
            pairs = _best_pairs(fit(tracks, boxes[free], labels[free])) if tracks and free else []
            for row, column in pairs:
                owners[free[column]] = tracks[row]
                tracks[row].correct(boxes[free[column]])
            return [free[column] for _, column in pairs]

        is_box = np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        sure, weak = is_box & (scores >= self.threshold), is_box & (scores < self.threshold)
        known = [track for track in self._tracks if track.id != NO_TRACK]
        new = [track for track in self._tracks if track.id == NO_TRACK]
        match(known, sure, _overlap(_SURE_IOU))
        match(known, weak, _overlap(_WEAK_IOU))
        sure &= ~_duplicates(boxes, scores, sure, list(owners))
        for i in match(new, sure, _overlap(_SURE_IOU)):
            owners[i].hits += 2 if scores[i] >= (1 + self.threshold) / 2 else 1
        # These two matches are no evidence of an object, but they keep its track alive.
        match(new, weak, _overlap(_WEAK_IOU))
        match([track for track in new if track.n_boxes == 1], sure, _nearness)
        for i in np.flatnonzero(sure).tolist():
            if i not in owners:
                owners[i] = _Track(boxes[i])
                owners[i].hits = 1
                self._tracks.append(owners[i])
        return owners

    def _confirm(self, tracks: Sequence[_Track]) -> None:
        """Gives each track the id of the lost one that it continues, or else a new id."""
        lost = [track for track in self._tracks if track.id != NO_TRACK and track.n_missed]
        if tracks and lost:
            fit = np.array([[_continuity(old, new) for old in lost] for new in tracks])
            for row, column in _best_pairs(fit):
                tracks[row].id, tracks[row].votes = lost[column].id, lost[column].votes
                self._tracks.remove(lost[column])
        for track in tracks:
            if track.id == NO_TRACK:
                track.id = self._last_id = self._last_id + 1

    def _end_lost_tracks(self) -> None:
        kept = []
        for track in self._tracks:
            if track.n_missed <= 1 or (track.id != NO_TRACK and track.unseen_for <= self.max_lost):
                kept.append(track)
            elif track.id != NO_TRACK:
                self._ended[track.label] += 1
        self._tracks = kept


def tracker_for(threshold: float, rate: Fraction | int) -> Tracker:
    """Makes a tracker that waits for a lost object for 60 frames, and at least two seconds."""
    return Tracker(threshold, max_lost=max(60, float(2 * rate)))


def tracked(
    results: Iterable[DetectionResult], tracker: Tracker, threshold: Threshold
) -> Iterator[DetectionResult]:
    """Adds the field `track_id`, gives boxes their track's class, and drops unused weak boxes."""
    previous = 0
    for result in results:
        elapsed, previous = (result.frame or 0) - previous, result.frame or 0
        scores = threshold.levelled(result.scores, result.labels)
        ids = tracker.update(result.xyxy, scores, result.labels, elapsed)
        of_tracks = tracker.labels
        label = [of_tracks.get(id, own) for id, own in zip(ids.tolist(), result.labels)]
        found = result.instances.replace(label=np.array(label, np.int32), track_id=ids)
        is_kept = (ids != NO_TRACK) | (scores >= tracker.threshold)
        yield result.replace(threshold.lowest, instances=found[is_kept])


def _checked(
    xyxy: ArrayLike, scores: ArrayLike | None, labels: ArrayLike | None
) -> tuple[Array, Array, Array]:
    boxes = np.asarray(xyxy, float)
    boxes = boxes if boxes.size else boxes.reshape(0, 4)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise UserError(f"xyxy must have the shape (N, 4), and has {boxes.shape}")
    scores = np.ones(len(boxes)) if scores is None else np.asarray(scores, float)
    labels = np.zeros(len(boxes), int) if labels is None else np.asarray(labels)
    if not scores.shape == labels.shape == (len(boxes),):
        raise UserError(
            f"{len(boxes)} boxes need as many scores and labels, "
            f"but these have the shapes {scores.shape} and {labels.shape}"
        )
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise UserError("a box ends before it starts; xyxy is left, top, right and bottom")
    return boxes, scores, labels.astype(object)


def _best_pairs(fit: Array) -> list[tuple[int, int]]:
    """Return the pairs of rows and columns with the highest total. A fit of 0 forbids a pair."""
    from scipy.optimize import linear_sum_assignment  # Its import is slow.

    rows, columns = linear_sum_assignment(fit, maximize=True)
    return [(row, column) for row, column in zip(rows, columns) if fit[row, column] > 0]


def _overlap(least: float) -> Callable[..., Array]:
    def fit(tracks: Sequence[_Track], boxes: Array, labels: Array) -> Array:
        iou = paired_ious(np.array([track.box for track in tracks])[:, None], boxes)
        is_same_class = np.array([track.label for track in tracks], object)[:, None] == labels
        n_missed = np.array([track.n_missed for track in tracks])[:, None]
        # Detectors waver between like classes, so a box in the very place may have another one.
        may_change = (iou >= _OTHER_CLASS_IOU) & (n_missed <= 2)
        weight = np.where(is_same_class, 1, 0.3 * may_change) * np.where(n_missed > 2, 0.7, 1)
        return (iou - least).clip(0) * weight

    return fit


def _nearness(tracks: Sequence[_Track], boxes: Array, labels: Array) -> Array:
    centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    return np.array(
        [_closeness(t, centres, sizes, _MAX_JUMP) * (labels == t.label) for t in tracks]
    )


def _continuity(lost: _Track, new: _Track) -> float:
    """Rate how well a new track continues a lost one. Two that were seen together get 0."""
    if lost.label != new.label or lost.unseen_for <= new.age:
        return 0
    return float(_closeness(lost, new.centre, new.size, _MAX_DETOUR))


def _closeness(track: _Track, centres: Array, sizes: Array, reach: float) -> Array:
    """Return 1 at the track's centre, and 0 from `reach` box sizes away or for an unlike size."""
    distance = np.linalg.norm((centres - track.centre) / track.size, axis=-1)
    is_alike = np.abs(np.log(sizes / track.size)).max(axis=-1) < np.log(_MAX_SIZE_RATIO)
    return (1 - distance / reach).clip(0) * is_alike


def _duplicates(boxes: Array, scores: Array, sure: Array, taken: list[int]) -> Array:
    """Marks second boxes on one object, as a detector gives when two classes fit it."""
    rank = np.where(sure, scores, -np.inf)
    rank[taken] = np.inf
    used, is_duplicate = np.flatnonzero(rank > -np.inf), np.zeros(len(boxes), bool)
    free = np.flatnonzero(np.isfinite(rank))
    overlaps = paired_ious(boxes[free, None], boxes[used]) > _DUPLICATE_IOU
    is_duplicate[free] = (overlaps & (rank[used] > rank[free, None])).any(axis=1)
    return is_duplicate
