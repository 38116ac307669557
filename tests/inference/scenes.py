"""Generated tracks, a detector's view of them, and IDF1."""

from collections import Counter

import numpy as np
from scipy.optimize import linear_sum_assignment

from chainer_det.structures.boxes import paired_ious

HEIGHT, WIDTH = 360, 640


def walkers(seed, n_objects=12, n_frames=200):
    """Rows of frame, id, label and box. Each object walks across, and half walk the other way."""
    rng, rows = np.random.default_rng(seed), []
    for id in range(n_objects):
        size = rng.uniform(26, 40) * np.array([1, 2])
        start, duration = id * 7, int(rng.uniform(0.45, 0.6) * n_frames)
        x = np.linspace(25, WIDTH - 25, duration)[:: 1 if id % 2 else -1]
        y = np.linspace(*rng.uniform(50, HEIGHT - 50, 2), duration)
        y += 4 * np.sin(np.arange(duration) / 9 + id)
        for frame, centre in enumerate(np.column_stack([x, y]), start):
            rows.append([frame, id, id % 3 == 0, *(centre - size / 2), *(centre + size / 2)])
    return np.array(rows)


def detected(truth, seed, missed=0.02, noise=0.03, false_alarms=0.3, pillar=(400, 425)):
    """Yields each frame's boxes, scores and labels. Nothing is seen behind the pillar."""
    rng = np.random.default_rng(seed)
    for frame in range(int(truth[:, 0].max()) + 1):
        rows = truth[truth[:, 0] == frame]
        boxes, x = rows[:, 3:], rows[:, [3, 5]].mean(axis=1)
        cover = paired_ious(boxes[:, None], boxes) * (boxes[:, None, 3] < boxes[:, 3])
        is_covered = cover.max(axis=1, initial=0) > 0.3
        scores = rng.uniform(0.6, 0.95, len(rows)) * np.where(is_covered, 0.4, 1)
        boxes = boxes + rng.normal(0, noise, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        seen = (rng.random(len(rows)) > missed) & ((x < pillar[0]) | (x > pillar[1]))
        n = rng.poisson(false_alarms)
        corners = rng.uniform(0, [WIDTH - 40, HEIGHT - 80], (n, 2))
        false = np.hstack([corners, corners + rng.uniform(20, [40, 80], (n, 2))])
        order = rng.permutation(seen.sum() + n)
        yield (
            np.vstack([boxes[seen], false])[order],
            np.append(scores[seen], rng.uniform(0.1, 0.7, n))[order],
            np.append(rows[seen, 2], rng.integers(0, 2, n)).astype(int)[order],
        )


def idf1(truth, tracked):
    """`tracked` has the boxes and ids of each frame. Ids are paired once, for the whole video."""
    shared, n_tracked = Counter(), 0
    for frame, (boxes, ids) in enumerate(tracked):
        rows, boxes, ids = truth[truth[:, 0] == frame], boxes[ids >= 0], ids[ids >= 0]
        n_tracked += len(ids)
        for i, j in np.argwhere(paired_ious(rows[:, None, 3:], boxes) >= 0.5):
            shared[int(rows[i, 1]), ids[j]] += 1
    table = np.zeros(np.max(list(shared), axis=0) + 1)
    table[tuple(np.transpose(list(shared)))] = list(shared.values())
    return 2 * table[linear_sum_assignment(table, maximize=True)].sum() / (len(truth) + n_tracked)
