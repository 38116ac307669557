"""Draws what the model finds during a run."""

from pathlib import Path

import chainer
import numpy as np
from chainer.training import Trainer
from PIL.Image import Image

from chainer_det.config.kinds import Count, Share
from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.tiles import Tiles
from chainer_det.drawing.boxes import save_picture
from chainer_det.models.detector_model import tasks_of
from chainer_det.structures.threshold import Threshold
from chainer_det.tasks.base import draw
from chainer_det.training.evaluators.base import require_predictor
from chainer_det.training.update.averaging import averaged


class DetectionPictures(chainer.training.Extension):
    """Draws the detections, and any masks, on the first validation images into `pictures/`."""

    trigger = (1, "run")
    FOLDER = "pictures"
    output_templates = (FOLDER + "/{}.png",)

    def __init__(
        self,
        dataset: DetectionDataset,
        model: chainer.Link,
        n_images: Count = 8,
        score_thresh: Share = 0.5,
        tiles: Tiles | None = None,
    ) -> None:
        self.dataset, self._predictor = dataset, require_predictor(dataset, model, tiles)
        self.n_images, self.score_thresh, self._tasks = n_images, score_thresh, tasks_of(model)

    def __call__(self, trainer: Trainer) -> None:
        for i, picture in enumerate(self.draw(trainer)):
            save_picture(picture, Path(trainer.out, self.FOLDER, f"{i}.png"))

    def draw(self, trainer: Trainer) -> list[Image]:
        with averaged(trainer):
            return [self._draw(i) for i in range(min(self.n_images, len(self.dataset)))]

    def _draw(self, i: int) -> Image:
        pixels = self.dataset.pixels(i)
        with np.errstate(over="ignore", invalid="ignore"):
            (found,) = self._predictor.detect([pixels])
        sure = found.above(Threshold(self.score_thresh))
        return draw(self._tasks, pixels, sure, self.dataset.label_names, enlarge=True)
