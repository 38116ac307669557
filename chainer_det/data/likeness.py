"""Finds the images that show the same thing, from their fingerprints and their names."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from chainer_det.data.fingerprints import roboflow_source

# A look is the 256-bit hash of a thumbnail. These are distances between looks, in bits.
# Unrelated pictures are about 128 apart.
SAME = 4  # One picture, saved again or resized.
NEAR = 20  # A correlation of 0.97.
SAME_SCENE = 64  # A correlation of 0.7.

_N_NEIGHBOURS = 6
_CLIP_WORD = re.compile(r"(?<![a-z])(frames?|clips?|videos?|vid|mp4|avi|mov|mkv)(?![a-z])")
_LAST_NUMBER = re.compile(r"(.*?)(\d{1,18})(\D*)")


def distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the bits in which (N, 4) looks differ, row by row."""
    return np.bitwise_count(first ^ second).sum(axis=1)


def close_pairs(prints: np.ndarray, limit: int) -> np.ndarray:
    """Return (2, M) positions of images whose looks are at most `limit` apart.

    Close looks mostly agree in some 16 bits, and so meet when sorted by those. That finds nearly
    every image's close ones without comparing all pairs.
    """
    present = np.flatnonzero(prints["look"].any(axis=1))
    looks = np.ascontiguousarray(prints["look"][present])
    pairs = [np.zeros((2, 0), np.int32)]
    for shift in range(16):
        keys = np.roll(looks.view("<u2"), shift, axis=1).view("<u8")[:, 0]
        order = np.argsort(keys, kind="stable")
        ordered, positions = looks[order], present[order].astype(np.int32)
        for step in range(1, _N_NEIGHBOURS + 1):
            close = np.flatnonzero(distances(ordered[:-step], ordered[step:]) <= limit)
            pairs.append(np.stack([positions[close], positions[close + step]]))
    return np.hstack(pairs)


def copy_pairs(prints: np.ndarray) -> np.ndarray:
    """Return (2, M) positions that link identical files, and Roboflow's versions of a photo."""
    pairs = []
    for values in (prints["content"], prints["source"]):
        _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
        pairs.append(np.stack([first[inverse], np.arange(len(prints))])[:, values != 0])
    return np.hstack(pairs)


def groups_of(count: int, *pairs: np.ndarray) -> np.ndarray:
    """Return for each position the lowest one that it is linked to, however indirectly."""
    group, (first, second) = np.arange(count), np.hstack(pairs)
    while (apart := group[first] != group[second]).any():
        first, second = group[first[apart]], group[second[apart]]
        np.minimum.at(group, np.maximum(first, second), np.minimum(first, second))
        while (group[group] != group).any():
            group = group[group]
    return group


def copies_of(originals: np.ndarray, prints: np.ndarray) -> np.ndarray:
    """Return which of `prints` show one of the `originals`, exactly or in another form."""
    found = np.isin(prints["content"], originals["content"])
    found |= np.isin(prints["source"], originals["source"]) & (prints["source"] != 0)
    if found.all() or not len(originals):
        return found
    count, both = len(originals), np.concatenate([originals, prints])
    low, high = np.sort(close_pairs(both, SAME), axis=0)
    across = (low < count) & (high >= count)
    within = ~across & (both["content"][low] != both["content"][high])
    alike = np.zeros(len(both), bool)
    alike[low[within]] = alike[high[within]] = True
    # Under a fixed camera, different photos look the same too. Then looks prove nothing.
    if alike.mean() <= 0.5:
        found[high[across] - count] = True
    return found


def clips_among(names: Sequence[str], prints: np.ndarray) -> list[np.ndarray]:
    """Return the positions of each clip's frames, in order.

    A clip is a numbered series of files that is called one, or whose neighbours look alike.
    """
    series = defaultdict(list)
    for i, name in enumerate(names):
        folder, file = os.path.split(name)
        if parts := _LAST_NUMBER.fullmatch(roboflow_source(file) or os.path.splitext(file)[0]):
            series[folder, parts[1], parts[3]].append((int(parts[2]), i))
    clips = []
    for (folder, *words), numbered in series.items():
        frames = np.array([i for _, i in sorted(numbered)])
        if _CLIP_WORD.search(" ".join([os.path.basename(folder), *words]).lower()):
            clips.append(frames)
        elif len(frames) > 3:
            clips += _scenes(frames, prints["look"][frames])
    return [clip for clip in clips if len(clip) > 1]


def _scenes(frames: np.ndarray, looks: np.ndarray) -> list[np.ndarray]:
    """Cut a series where its scene changes. Photos that merely have numbers give nothing."""
    steps = distances(looks[:-1], looks[1:])
    usual, far = np.median(steps), np.median(distances(looks, np.roll(looks, len(looks) // 2, 0)))
    if looks.any(axis=1).mean() < 0.5 or usual > max(NEAR, min(SAME_SCENE, 0.7 * far)):
        return []
    return np.split(frames, np.flatnonzero(steps > SAME_SCENE) + 1)
