"""Defines the classifier: a backbone, global average pooling and one linear layer."""

from collections.abc import Iterable
from typing import Annotated

import chainer
import chainer.functions as F
import chainer.links as L
import cv2
import numpy as np
from chainer import Variable
from chainer.backends.cuda import to_cpu

from chainer_det.config.kinds import Count, InSlot, NameOrPath
from chainer_det.data.augment.classification import LabelledScene, crop_centre
from chainer_det.data.augment.geometry import Scale
from chainer_det.data.images import to_pixels
from chainer_det.models.backbones.base import feature_maps, input_mean
from chainer_det.models.detector_model import DetectorModel
from chainer_det.models.inputs import stack_images
from chainer_det.models.weights.layout import ClassRows, WeightLayout
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import Prediction, Sample
from chainer_det.structures.threshold import Threshold
from chainer_det.tasks.image_labels import ImageLabels


class Classifier(DetectorModel):
    """Gives an image one class or, with `multi_label`, any number of them.

    An image is resized to a square of side `insize`. With `center_crop`, one that no augmentation
    has cropped is first cut to its central square, of that share of the short side: 0.875 is the
    usual resize to 256 and crop to 224.
    """

    backbone_path = "backbone"
    lowest_score = 0.0
    weight_layout = WeightLayout(("backbone/",), (ClassRows("fc/[Wb]", n_leading=0),))

    def __init__(
        self,
        n_fg_class: Count,
        backbone: Annotated[chainer.Link, InSlot("backbone")],
        pretrained: NameOrPath | None = None,
        insize: Count = 224,
        center_crop: Scale | None = None,
        multi_label: bool = False,
    ) -> None:
        super().__init__()
        if not n_fg_class:
            raise ValueError("the dataset has no `label_names`; list them as data.classes")
        if n_fg_class == 1 and not multi_label:
            raise ValueError("the data has one class; set model.multi_label=true for a yes or no")
        width = feature_maps(backbone, 1).widths[-1]
        with self.init_scope():
            self.backbone = backbone
            self.fc = L.Linear(width, n_fg_class, initialW=chainer.initializers.Normal(0.01))
        self.n_fg_class, self.multi_label = n_fg_class, multi_label
        self.tasks = (ImageLabels(multi_label),)
        self.center_crop, self.mean = center_crop, input_mean(backbone)
        self.set_input_size(insize)
        self.use_preset("visualize")
        if pretrained:
            self.load_pretrained(pretrained)

    def set_input_size(self, size: int | Size) -> None:
        self.size: Size = (size, size) if isinstance(size, int) else size

    def forward(self, x: Variable) -> Variable:
        """Returns the logits, of shape (N, classes)."""
        return self.fc(F.mean(self.backbone(x)[-1], axis=(2, 3)))

    def prepare(self, scene: LabelledScene) -> Sample:
        """Crops and resizes the scene to the input's size."""
        if self.center_crop and not scene.is_cropped:
            zoom = self.center_crop * np.divide(scene.size, self.size).min()
            crop_centre(scene, zoom * self.size[0], zoom * self.size[1])
        shrinks = scene.size[0] > self.size[0] and scene.size[1] > self.size[1]
        return scene.render(self.size, cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)

    def detect(self, images: Iterable[Array]) -> list[Prediction]:
        samples = (Sample(to_pixels(image.transpose(2, 0, 1))) for image in images)
        if not (inputs := [self.prepare(LabelledScene(sample)).image for sample in samples]):
            return []
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            logits = self(Variable(stack_images(inputs, self.mean, self.device))).array
        scores = (F.sigmoid if self.multi_label else F.softmax)(to_cpu(logits)).array
        return [Prediction(image_labels=own).above(Threshold(self.score_thresh)) for own in scores]
