"""What `Detector.detect` gives for one image."""

from collections import Counter
from collections.abc import Sequence

from PIL import Image

from chainer_det.drawing.boxes import encode_picture
from chainer_det.structures.boxes import Array
from chainer_det.structures.samples import Prediction
from chainer_det.tasks.base import Task, draw
from chainer_det.tasks.boxes import BOXES

_MAX_SHOWN_SIDE = 1280  # A notebook stores each picture that it shows.


class DetectionResult:
    """The objects in an image, or a classifier's classes for it, best first."""

    xyxy: Array  # (N, 4): left, top, right, bottom. A classifier gives no rows.
    labels: Array
    scores: Array
    mask: Array | None = None  # (H, W): 0 for the background, and else a label plus 1.

    def __init__(
        self,
        image: Array,
        prediction: Prediction,
        label_names: Sequence[str],
        threshold: float,
        tasks: Sequence[Task] = (BOXES,),
    ) -> None:
        for task in dict.fromkeys([BOXES, *tasks]):
            vars(self).update(task.arrays(prediction))
        self.names = [label_names[label] for label in self.labels]
        self.image, self.threshold, self._label_names = image, threshold, label_names
        self._prediction, self._tasks = prediction, tasks

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        counts = ", ".join(f"{n} {name}" for name, n in Counter(self.names).most_common())
        return f"<DetectionResult: {counts or 'no objects'}; threshold {self.threshold:.3g}>"

    def draw(self) -> Image.Image:
        """Returns the image at its own size, with what was found in it."""
        return draw(self._tasks, self.image, self._prediction, self._label_names)

    def _repr_png_(self) -> bytes:
        picture = self.draw()
        picture.thumbnail((_MAX_SHOWN_SIDE, _MAX_SHOWN_SIDE))
        return encode_picture(picture, ".png")
