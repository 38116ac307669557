"""Finds images that are in two splits."""

import hashlib
import os
from collections import defaultdict

from chainer_det.data.dataset import DetectionDataset


def shared_images(train: DetectionDataset, other: DetectionDataset) -> list[str]:
    """Files of `other` that `train` has too, under any name."""
    by_length = defaultdict(list)
    for file in filter(None, (train.record(i).file for i in range(len(train)))):
        by_length[os.path.getsize(file)].append(file)
    digests: dict[int, set[bytes]] = {}
    shared = []
    for file in filter(None, (other.record(i).file for i in range(len(other)))):
        length = os.path.getsize(file)
        if length in by_length:
            if length not in digests:
                digests[length] = set(map(_digest, by_length[length]))
            if _digest(file) in digests[length]:
                shared.append(file)
    return shared


def _digest(file: str) -> bytes:
    with open(file, "rb") as content:
        return hashlib.file_digest(content, "sha256").digest()
