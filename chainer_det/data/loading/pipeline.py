"""Makes one training example: it decodes, augments, and encodes for the train chain."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from chainer_det.data.augment.mixing import Mixing
from chainer_det.data.augment.scene import Augmentation, Scene
from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.tiles import RandomTile, Tiles
from chainer_det.runtime.streams import seed_host_generators
from chainer_det.structures.boxes import Size
from chainer_det.structures.samples import Sample

# One of ours, or a user's function from an example to an example.
Transform = Augmentation | Mixing | Callable[[object], object]


class Encoder(Protocol):
    """A train chain's last step in the loader: from a scene to arrays at the input size."""

    def input_size(self, size: Size) -> Size: ...

    def __call__(self, scene: Scene, rng: np.random.Generator) -> object: ...


class Until(NamedTuple):
    """A step that is left out from the iteration `end()` on."""

    step: Transform
    end: Callable[[], int]


class Pipeline:
    def __init__(
        self,
        dataset: Dataset,
        augment: Sequence[Transform | Until] = (),
        encoder: Encoder | None = None,
        tiles: Tiles | None = None,
    ) -> None:
        self.dataset, self.encoder, self.tiles = dataset, encoder, tiles
        self.augment = [RandomTile(tiles), *augment] if tiles else augment
        self._last: tuple[tuple[int, int], Sample] | None = None

    def __call__(self, index: int, rng: np.random.Generator, iteration: int = 0) -> object:
        example = self.augmented(index, rng, iteration)
        if self.encoder:
            return self.encoder(Scene.of(example, iteration), rng)
        return example.to_example() if isinstance(example, Scene) else example

    def ends(self) -> list[int]:
        """Returns the iteration at which each step with an `until` ends, as far as is known now."""
        return [step.end() for step in self.augment if isinstance(step, Until)]

    def augmented(self, index: int, rng: np.random.Generator, iteration: int = 0) -> object:
        """Returns a `Scene`, or whatever the user's dataset or last transform returns."""
        seed_host_generators(rng)
        steps = [
            step.step if isinstance(step, Until) else step
            for step in self.augment
            if not isinstance(step, Until) or iteration < step.end()
        ]
        return self._through(steps, index, rng, iteration)

    def _through(
        self, steps: list[Transform], index: int, rng: np.random.Generator, iteration: int
    ) -> object:
        if not steps:
            return self._load(index, iteration)
        *earlier, step = steps
        example = self._through(earlier, index, rng, iteration)
        if not isinstance(step, Augmentation | Mixing):
            return step(example.to_example() if isinstance(example, Scene) else example)

        def draw() -> Scene:
            other = int(rng.integers(len(self.dataset)))
            return Scene.of(self._through(earlier, other, rng, iteration), iteration)

        scene = Scene.of(example, iteration)
        if isinstance(step, Augmentation):
            step.apply(scene, rng)
        elif rng.random() < step.probability:
            step.mix(scene, draw, rng)
        return scene

    def _load(self, index: int, iteration: int) -> object:
        if not isinstance(self.dataset, DetectionDataset):
            return self.dataset[index]
        if not self.tiles:
            return Scene(self.dataset.sample(index), iteration)
        # An image's tiles follow each other, and share one decoding within a batch.
        if self._last is None or self._last[0] != (iteration, index):
            self._last = (iteration, index), self.dataset.sample(index)
        return Scene(self._last[1], iteration)
