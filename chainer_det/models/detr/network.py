"""Defines DETR's network, prepares its input, and turns its outputs into detections."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import Variable
from chainer.backends.cuda import to_cpu

from chainer_det.config.kinds import Count, InSlot, NameOrPath
from chainer_det.models.backbones.base import feature_maps, input_mean
from chainer_det.models.detector_model import DetectorModel
from chainer_det.models.detr.transformer import Transformer
from chainer_det.models.detr.weights import COCO_IDS, N_LOGITS, PUBLISHED, load_weights
from chainer_det.models.inputs import resized, stack_images
from chainer_det.models.weights.layout import WeightLayout
from chainer_det.models.weights.pretrained import require_source
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import Prediction

# Multiplying (centre x, centre y, width, height) by this gives (y_min, x_min, y_max, x_max).
TO_CORNERS = np.array([[0, 1, 0, 1], [1, 0, 1, 0], [0, -0.5, 0, 0.5], [-0.5, 0, 0.5, 0]], "f")


class DETR(DetectorModel):
    """Finds COCO's 80 classes with the weights of `facebook/detr-resnet-50`. It does not train.

    An image is resized until its sides reach `min_size` or `max_size`. Each of the `n_queries`
    queries finds at most one object. The encoder and the decoder each have `depth` layers.
    """

    weight_layout = WeightLayout()
    sure_score, lowest_score = 0.9, 0.0

    def __init__(
        self,
        backbone: Annotated[chainer.Link, InSlot("backbone")],
        pretrained: NameOrPath | None = None,
        min_size: Count = 800,
        max_size: Count = 1333,
        channels: Count = 256,
        depth: Count = 6,
        n_queries: Count = 100,
    ) -> None:
        super().__init__()
        (n_features,) = feature_maps(backbone, 32).widths
        with self.init_scope():
            self.backbone = backbone
            self.input_projection = L.Convolution2D(n_features, channels, 1)
            self.transformer = Transformer(channels, depth, n_queries)
            self.classes = L.Linear(channels, N_LOGITS)
            self.boxes = chainer.ChainList(
                *(L.Linear(channels, n) for n in (channels, channels, 4))
            )
        self.mean, self.max_detections = input_mean(backbone), n_queries
        self.min_size, self.max_size = min_size, max_size
        self.use_preset("visualize")
        if pretrained:
            self.load_pretrained(pretrained)

    def check_pretrained(self, source: str | Path) -> None:
        require_source(source, list(PUBLISHED))

    def load_pretrained(self, source: str | Path, label_names: Sequence[str] | None = None) -> None:
        self.check_pretrained(source)
        load_weights(self, PUBLISHED.get(str(source), source))

    def set_input_size(self, size: int | Size) -> None:
        """One number sets the shorter side, and the limit on the longer side follows it."""
        if isinstance(size, int):
            size = size, round(size * self.max_size / self.min_size)
        self.min_size, self.max_size = sorted(size)

    def input_size(self, size: Size) -> Size:
        """Returns the size that an image is resized to, rounded as in DETR's training."""
        short, long = sorted(size)
        height, width = (
            max(min(n * self.min_size // short, (n * self.max_size + long // 2) // long), 1)
            for n in size
        )
        return height, width

    def forward(self, x: Variable) -> tuple[Variable, Variable]:
        """For a batch of one image, returns each query's box and the probability of each id.

        A box is (centre x, centre y, width, height), in fractions of the image's sides.
        """
        h = self.transformer(self.input_projection(self.backbone(x)[-1]))
        first, second, last = self.boxes
        return F.sigmoid(last(F.relu(second(F.relu(first(h)))))), F.softmax(self.classes(h))

    def detect(self, images: Iterable[Array]) -> list[Prediction]:
        return list(map(self._detect, images))

    def _detect(self, image: Array) -> Prediction:
        original = (image.shape[0], image.shape[1])
        size = self.input_size(original)
        # Shrinking a large photo in one step would skip most of its pixels.
        image = resized(image, (min(original[0], 2 * size[0]), min(original[1], 2 * size[1])))
        x = stack_images([resized(image, size)], self.mean, self.device)
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            boxes, probabilities = (to_cpu(y.array) for y in self(Variable(x)))
        scores = probabilities[:, list(COCO_IDS.values())]
        bbox = boxes @ TO_CORNERS * np.tile(original, 2).astype(np.float32)
        found = Prediction.of(bbox, scores.argmax(axis=1).astype(np.int32), scores.max(axis=1))
        sure = found.instances[found.instances.score >= self.score_thresh]
        return Prediction(sure.by_score().clipped(original))
