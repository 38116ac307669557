"""Cuts large images into square tiles for training and prediction, as the key `tiles` asks."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from chainer_det.config.kinds import Count, Natural
from chainer_det.data.augment.geometry import crop_near_object
from chainer_det.data.augment.scene import Augmentation, Scene
from chainer_det.errors import UserError
from chainer_det.structures.boxes import Array, Size

MIN_SIZE = 32
MAX_CROPS = 4  # Of one image in a row. More would save decoding, but make batches monotonous.
_SHARE_OF_WHOLE_IMAGES = 0.1
_SMALLEST_VISIBLE_SHARE = 0.01  # Of an image's side. A smaller box vanishes in the whole image.


@dataclass(frozen=True)
class Tiles:
    """`size` and `overlap` count the image's pixels. The default overlap is a fifth of a tile."""

    size: Count
    overlap: Natural | None = None

    def __post_init__(self) -> None:
        if self.size < MIN_SIZE or 2 * self.shared > self.size:
            raise UserError(
                f"tiles: size must be {MIN_SIZE} or more, and overlap at most half of it; "
                f"got {self.size} and {self.shared}"
            )

    @property
    def shared(self) -> int:
        """The least number of pixels that neighbours have in common."""
        return self.size // 5 if self.overlap is None else self.overlap

    def windows(self, size: Size) -> Array:
        """Returns evenly spaced boxes that cover an image, row by row."""

        def starts(length: int) -> list[int]:
            n_steps = max(math.ceil((length - self.size) / (self.size - self.shared)), 0)
            return [(length - self.size) * i // max(n_steps, 1) for i in range(n_steps + 1)]

        corners = np.array(list(itertools.product(*map(starts, size))))
        return np.hstack([corners, np.minimum(corners + self.size, size)])

    def n_crops(self, size: Size) -> int:
        """Returns how many crops of an image an epoch has."""
        return min(max(round(size[0] * size[1] / self.size**2), 1), MAX_CROPS)


TilesSetting = Literal["auto"] | Count | Tiles | None


def tiles_from(setting: int | Mapping[str, int] | None) -> Tiles | None:
    """Makes the tiles of a checked config, in which `auto` has been replaced."""
    if setting is None:
        return None
    return Tiles(setting) if isinstance(setting, int) else Tiles(**setting)


class RandomTile(Augmentation):
    """Cuts out a tile. Now and then it keeps the whole image, for objects larger than a tile."""

    def __init__(self, tiles: Tiles) -> None:
        self._side = tiles.size

    def apply(self, scene: Scene, rng: np.random.Generator) -> None:
        height, width = scene.size
        if max(height, width) <= self._side:
            return
        if rng.random() < _SHARE_OF_WHOLE_IMAGES:
            sides = (scene.bbox[:, 2:] - scene.bbox[:, :2]).max(axis=1)
            scene.keep_boxes(sides >= _SMALLEST_VISIBLE_SHARE * math.sqrt(height * width))
        else:
            crop_near_object(scene, (min(height, self._side), min(width, self._side)), rng)
