"""Repeats an image within an epoch if it shows a rare class, or has several tiles."""

from dataclasses import dataclass

import numpy as np

from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.tiles import Tiles
from chainer_det.structures.boxes import Array


@dataclass(frozen=True, eq=False)
class Sampling:
    """An epoch visits image `i` `visits[i]` times on average, for `crops[i]` samples in a row."""

    visits: Array
    crops: Array

    @classmethod
    def of(
        cls, dataset: DetectionDataset, repeat_threshold: float | None, tiles: Tiles | None
    ) -> "Sampling | None":
        """Returns None if every image comes up once in an epoch."""
        indices = range(len(dataset))
        visits, crops = np.ones(len(dataset)), np.ones(len(dataset), int)
        if repeat_threshold:
            labels = [np.unique(dataset.usable_boxes(i)[1]) for i in indices]
            visits = repeat_factors(labels, repeat_threshold)
        if tiles:
            crops = np.array([tiles.n_crops(dataset.record(i).size) for i in indices])
        return None if (visits * crops == 1).all() else cls(visits, crops)

    def __len__(self) -> int:
        """Every epoch has this length, so that positions stay a function of the iteration."""
        return round(float(self.visits @ self.crops))

    def epoch(self, rng: np.random.Generator, shuffle: bool) -> Array:
        """Returns the image of each sample."""
        whole = np.floor(self.visits).astype(int)
        # The fractions are drawn at even steps from a random start, so that their total is fixed.
        order = rng.permutation(len(whole))
        ends = np.cumsum((self.visits - whole)[order]) + rng.random()
        whole[order] += np.diff(np.floor(ends), prepend=0).astype(int)
        images = np.repeat(np.arange(len(whole)), whole)
        images = rng.permutation(images) if shuffle else images
        return np.resize(np.repeat(images, self.crops[images]), len(self))


def repeat_factors(labels: list[Array], threshold: float) -> Array:
    """Computes LVIS's repeat factors (Gupta et al., 2019) from each image's distinct classes.

    A class in a share `f` of the images below `threshold` has the factor `sqrt(threshold / f)`.
    An image has the largest factor of its classes.
    """
    shares = np.bincount(np.concatenate(labels)) / len(labels)
    factors = np.sqrt(threshold / shares.clip(1e-12))
    return np.array([factors[classes].max(initial=1) for classes in labels])
