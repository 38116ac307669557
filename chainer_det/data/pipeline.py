"""Makes one training example: decode, augment, and encode for the train chain."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from chainer_det.data.augment.mixing import Mixing
from chainer_det.data.augment.scene import Augmentation, Scene
from chainer_det.data.dataset import DetectionDataset
from chainer_det.runtime.streams import seed_host_generators


class Encoder(Protocol):
    """A train chain's last step in the loader: from a scene to arrays at the input size."""

    def input_size(self, size: tuple[int, int]) -> tuple[int, int]: ...

    def __call__(self, scene: Scene, rng: np.random.Generator) -> Any: ...


def encoder_of(chain: Any) -> Encoder | None:
    encoder = getattr(chain, "encoder", None)
    return encoder if hasattr(encoder, "input_size") else None


class Until(NamedTuple):
    """A step that is left out from the iteration `end()` on."""

    step: Any
    end: Callable[[], int]


class Pipeline:
    def __init__(
        self, dataset: Any, augment: Sequence[Any] = (), encoder: Encoder | None = None
    ) -> None:
        self.dataset, self.augment, self.encoder = dataset, augment, encoder

    def __call__(self, index: int, rng: np.random.Generator, iteration: int = 0) -> Any:
        sample = self.augmented(index, rng, iteration)
        if self.encoder:
            return self.encoder(Scene.of(sample), rng)
        return sample.to_example() if isinstance(sample, Scene) else sample

    def augmented(self, index: int, rng: np.random.Generator, iteration: int = 0) -> Any:
        """A `Scene`, or whatever the user's dataset or last transform returns."""
        seed_host_generators(rng)
        steps = [
            step.step if isinstance(step, Until) else step
            for step in self.augment
            if not isinstance(step, Until) or iteration < step.end()
        ]
        return self._through(steps, index, rng)

    def _through(self, steps: list[Any], index: int, rng: np.random.Generator) -> Any:
        if not steps:
            ours = isinstance(self.dataset, DetectionDataset)
            return Scene(*self.dataset.load(index)) if ours else self.dataset[index]
        *earlier, step = steps
        sample = self._through(earlier, index, rng)
        if not isinstance(step, Augmentation | Mixing):
            return step(sample.to_example() if isinstance(sample, Scene) else sample)

        def draw() -> Scene:
            return Scene.of(self._through(earlier, int(rng.integers(len(self.dataset))), rng))

        scene = Scene.of(sample)
        if isinstance(step, Augmentation):
            step.apply(scene, rng)
        elif rng.random() < step.probability:
            step.mix(scene, draw, rng)
        return scene
