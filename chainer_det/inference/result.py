"""What `Detector.detect` gives for one image."""

from collections import Counter
from collections.abc import Sequence

from PIL import Image

from chainer_det.drawing.boxes import draw_boxes, encode_picture
from chainer_det.drawing.masks import overlay
from chainer_det.structures.boxes import Array
from chainer_det.structures.samples import Prediction

_MAX_SHOWN_SIDE = 1280  # A notebook stores each picture that it shows.


class DetectionResult:
    """The objects in an image, best first."""

    def __init__(
        self, image: Array, prediction: Prediction, label_names: Sequence[str], threshold: float
    ) -> None:
        found = prediction.instances
        self.xyxy: Array = found.bbox[:, [1, 0, 3, 2]]  # (N, 4): left, top, right, bottom.
        self.labels, self.scores = found.label, found.score
        self.names = [label_names[label] for label in found.label]
        self.mask = prediction.class_mask  # (H, W): 0 for the background, and else a label plus 1.
        self.image, self.threshold, self._label_names = image, threshold, label_names

    def __len__(self) -> int:
        return len(self.xyxy)

    def __repr__(self) -> str:
        counts = ", ".join(f"{n} {name}" for name, n in Counter(self.names).most_common())
        return f"<DetectionResult: {counts or 'no objects'}; threshold {self.threshold:.3g}>"

    def draw(self) -> Image.Image:
        """The image at its own size, with the boxes and any mask."""
        pixels, bbox = overlay(self.image, self.mask), self.xyxy[:, [1, 0, 3, 2]]
        return draw_boxes(pixels, bbox, self.labels, self._label_names, self.scores, enlarge=False)

    def _repr_png_(self) -> bytes:
        picture = self.draw()
        picture.thumbnail((_MAX_SHOWN_SIDE, _MAX_SHOWN_SIDE))
        return encode_picture(picture, ".png")
