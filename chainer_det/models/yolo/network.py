"""Defines ChainerCV's YOLOv2 and YOLOv3 at any input size, and YOLOv3 on other backbones."""

import abc
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import chainer
import chainer.functions as F
import chainer.links as L
import cv2
import numpy as np
from chainer import Variable
from chainer.backends.cuda import to_cpu
from chainercv.links import Conv2DBNActiv
from chainercv.links.model import yolo

from chainer_det.config.kinds import Count, InSlot, NameOrPath, Positive, Share
from chainer_det.data.augment.darknet import GREY
from chainer_det.models import decoding
from chainer_det.models.backbones.base import feature_maps, input_mean
from chainer_det.models.detector_model import DetectorModel
from chainer_det.models.inputs import fit_inside, resized, round_up, run_on_zeros, stack_images
from chainer_det.models.weights import pretrained as sources
from chainer_det.models.weights.layout import ClassRows, WeightLayout
from chainer_det.models.weights.npz import is_npz
from chainer_det.models.yolo import darknet_weights
from chainer_det.models.yolo.slots import FIRST_CLASS, OBJECTNESS, Level, Slots, slots_for
from chainer_det.structures.affine import Affine
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import Prediction

Anchors = Sequence[tuple[Positive, Positive]]
InputSize = Count | tuple[Count, Count]

CLASS_ROWS = (ClassRows(r"subnet/(\d+/1/)?[Wb]", n_leading=FIRST_CLASS, per_anchor=True),)
V2_ANCHORS = tuple((32 * height, 32 * width) for height, width in yolo.YOLOv2._anchors)
V3_ANCHORS = tuple(anchor for level in reversed(yolo.YOLOv3._anchors) for anchor in level)
COARSEST_STRIDE = 32
_V3_STRIDES = (8, 16, 32)
_FIRST_OBJECTNESS = 0.01  # A low start keeps the background from swamping the loss.


def frame_with_side(frame: Size, side: int) -> Size:
    """Return the frame of about the same shape whose longer side is `side`."""
    return round_up(fit_inside(frame, (side, side)), COARSEST_STRIDE)


def letterbox(image: Array, frame: Size) -> tuple[Array, Array]:
    """Centre an HWC image in a grey frame, as Darknet does. Also return the shift of its boxes."""
    margin = np.subtract(frame, image.shape[:2])
    (top, left), (bottom, right) = (margin // 2).tolist(), (margin - margin // 2).tolist()
    framed = cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=GREY)
    return framed, np.array([top, left, top, left], np.float32)


class YOLO(DetectorModel):
    """Calling it gives ChainerCV's locations, objectness and class logits."""

    mean = np.zeros((3, 1, 1), np.float32)
    input_scale = 1 / 255  # This applies after the mean is subtracted.
    exclusive_classes: bool  # Whether classes get a softmax, and not each a sigmoid.
    lowest_score = 0.005
    max_detections: int

    def __init__(
        self,
        n_fg_class: int,
        insize: int | Size,
        anchors: Anchors,
        strides: Sequence[int],
        nms_thresh: float,
        vote_thresh: float | None,
        max_detections: int,
    ) -> None:
        super().__init__()
        n_each, spare = divmod(len(anchors), len(strides))
        if spare or not n_each:
            raise ValueError(
                f"anchors needs as many pairs for each of the {len(strides)} output maps, and at "
                f"least one, but has {len(anchors)}"
            )
        pairs = tuple((height, width) for height, width in anchors)
        levels = [Level(s, pairs[i * n_each :][:n_each]) for i, s in enumerate(strides)]
        self.levels = tuple(reversed(levels))  # The network puts the coarsest first.
        self.n_fg_class, self._n_outputs = n_fg_class, n_each * (FIRST_CLASS + n_fg_class)
        self.frame = round_up((insize,) * 2 if isinstance(insize, int) else insize, COARSEST_STRIDE)
        self.nms_thresh, self.vote_thresh = nms_thresh, vote_thresh
        self.max_detections, self.max_candidates = max_detections, max(10 * max_detections, 1000)
        self.use_preset("visualize")

    @abc.abstractmethod
    def _maps(self, x: Variable) -> list[Variable]:
        """Return the output layers' results, in the order of `levels`."""

    @abc.abstractmethod
    def _in_darknet_order(self) -> list[chainer.Link]:
        """Return the parts of the network, as Darknet's configuration lists them."""

    def _finish(self, backbone: Iterable[str], pretrained: str | Path | None) -> None:
        self.weight_layout = WeightLayout(tuple(backbone), CLASS_ROWS)
        run_on_zeros(self, 1, 3, 2 * COARSEST_STRIDE, 2 * COARSEST_STRIDE)
        if pretrained:
            self.load_pretrained(pretrained)

    @property
    def insize(self) -> int | Size:
        return self.frame[0] if self.frame[0] == self.frame[1] else self.frame

    def set_input_size(self, size: int | Size) -> None:
        """The anchors keep their sizes in pixels. One number is the new longer side."""
        if isinstance(size, int):
            self.frame = frame_with_side(self.frame, size)
        else:
            self.frame = round_up(size, COARSEST_STRIDE)

    def check_pretrained(self, source: str | Path) -> None:
        super().check_pretrained(source)
        if self._is_darknet_file(source):
            darknet_weights.check(Path(source), self, self._in_darknet_order())

    def load_pretrained(self, source: str | Path, label_names: Sequence[str] | None = None) -> None:
        self.check_pretrained(source)
        if self._is_darknet_file(source):
            darknet_weights.load(Path(source), self, self._in_darknet_order())
        else:
            super().load_pretrained(source, label_names)

    def _is_darknet_file(self, source: str | Path) -> bool:
        return not (self.backbone_path or source in self.published_urls or is_npz(Path(source)))

    def slots(self, frame: Size) -> Slots:
        return slots_for(frame, self.levels)

    def batch_of(self, framed: Sequence[Array]) -> Array:
        """Return the network's input for letterboxed HWC images."""
        x = stack_images(framed, self.mean, self.device)
        with chainer.using_device(self.device):
            x *= np.float32(self.input_scale)
        return x

    def outputs(self, x: Variable) -> Variable:
        """Return a row for each image and slot. The input's sides are multiples of 32."""
        shape = (len(x), -1, FIRST_CLASS + self.n_fg_class)
        return F.concat([h.transpose(0, 2, 3, 1).reshape(shape) for h in self._maps(x)])

    def forward(self, x: Variable) -> tuple[Variable, Variable, Variable]:
        y = self.outputs(x)
        return y[:, :, :OBJECTNESS], y[:, :, OBJECTNESS], y[:, :, FIRST_CLASS:]

    def detect(self, images: Iterable[Array]) -> list[Prediction]:
        def prepare(image: Array) -> tuple[Array, Array, Size]:
            size = (image.shape[0], image.shape[1])
            return *letterbox(resized(image, fit_inside(size, self.frame)), self.frame), size

        inputs = list(map(prepare, images))
        if not inputs:
            return []
        framed, shifts, sizes = zip(*inputs)
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            outputs = to_cpu(self.outputs(Variable(self.batch_of(framed))).array)
        return list(map(self._detections, outputs, shifts, sizes))

    def _detections(self, outputs: Array, shift: Array, size: Size) -> Prediction:
        logits = outputs[:, FIRST_CLASS:]
        classes = F.softmax(logits).array if self.exclusive_classes else decoding.sigmoid(logits)
        found = decoding.select_detections(
            self.slots(self.frame).decode(outputs),
            decoding.sigmoid(outputs[:, [OBJECTNESS]]) * classes,
            *self.selection(),
        )
        zoom = np.divide(size, fit_inside(size, self.frame))
        return Prediction(found.transformed(Affine.scale(zoom, -shift[:2] * zoom)).clipped(size))


class YOLOv2(YOLO):
    """ChainerCV's YOLOv2. `pretrained` is voc0712, an .npz file or Darknet's weights.

    An image is letterboxed into `insize`: a side, or a height and a width, rounded up to multiples
    of 32. `anchors` are heights and widths in input pixels. With `vote_thresh`, the candidates that
    overlap a detection by that IoU refine its box.
    """

    exclusive_classes = True
    published_urls = sources.urls_of(yolo.YOLOv2._models)

    def __init__(
        self,
        n_fg_class: Count,
        pretrained: NameOrPath | None = None,
        insize: InputSize = 416,
        anchors: Anchors = V2_ANCHORS,
        nms_thresh: Share = 0.45,
        vote_thresh: Share | None = None,
        max_detections: Count = 300,
    ) -> None:
        super().__init__(n_fg_class, insize, anchors, [32], nms_thresh, vote_thresh, max_detections)
        with self.init_scope():
            self.extractor = yolo.Darknet19Extractor()
            self.subnet = L.Convolution2D(self._n_outputs, 1)
        self._finish((f"extractor/{i}/" for i in range(18)), pretrained)

    def _maps(self, x: Variable) -> list[Variable]:
        return [self.subnet(self.extractor(x))]

    def _in_darknet_order(self) -> list[chainer.Link]:
        return [self.extractor, self.subnet]


class YOLOv3(YOLO):
    """ChainerCV's YOLOv3, with YOLOv2's arguments. The first third of `anchors` is for stride 8.

    A `backbone` replaces Darknet-53, and `pretrained` is then that backbone's. Its heads can be
    made lighter: each has `depth` pairs of layers, and `channels` is the width of the finest.
    """

    exclusive_classes = False
    published_urls = sources.urls_of(yolo.YOLOv3._models)

    def __init__(
        self,
        n_fg_class: Count,
        pretrained: NameOrPath | None = None,
        insize: InputSize = 416,
        anchors: Anchors = V3_ANCHORS,
        nms_thresh: Share = 0.45,
        vote_thresh: Share | None = None,
        max_detections: Count = 300,
        backbone: Annotated[chainer.Link, InSlot("backbone")] | None = None,
        channels: Count = 128,
        depth: Count = 3,
    ) -> None:
        super().__init__(
            n_fg_class, insize, anchors, _V3_STRIDES, nms_thresh, vote_thresh, max_detections
        )
        widths = (4 * channels, 2 * channels, channels)
        if backbone is None:
            if (channels, depth) != (128, 3):
                raise ValueError("channels and depth can be changed only with a backbone")
            extractor, names = yolo.Darknet53Extractor(), [f"extractor/{i}/" for i in range(29)]
        else:
            extractor, names = _Extractor(backbone, widths, depth), ["extractor/base/"]
            self.mean, self.input_scale = input_mean(backbone), 1
            self.backbone_path = "extractor.base"
        with self.init_scope():
            self.extractor = extractor
            self.subnet = chainer.ChainList(
                *(chainer.Sequential(_unit(2 * n, 3), self._output_layer()) for n in widths)
            )
        self._finish(names, pretrained)

    def _output_layer(self) -> L.Convolution2D:
        if not isinstance(self.extractor, _Extractor):
            return L.Convolution2D(self._n_outputs, 1)
        bias = np.zeros(self._n_outputs, np.float32)
        bias[OBJECTNESS :: FIRST_CLASS + self.n_fg_class] = -math.log(1 / _FIRST_OBJECTNESS - 1)
        init = chainer.initializers.Normal(0.01)
        return L.Convolution2D(self._n_outputs, 1, initialW=init, initial_bias=bias)

    def _maps(self, x: Variable) -> list[Variable]:
        return [head(h) for head, h in zip(self.subnet, self.extractor(x))]

    def _in_darknet_order(self) -> list[chainer.Link]:
        links, (coarse, middle, fine) = list(self.extractor), self.subnet
        return [*links[:34], coarse, *links[34:40], middle, *links[40:], fine]


def _unit(n_out: int, ksize: int) -> Conv2DBNActiv:
    return Conv2DBNActiv(n_out, ksize, pad=ksize // 2, activ=yolo.yolo_v3._leaky_relu)


class _Extractor(chainer.Chain):
    """Puts the layers of `Darknet53Extractor` on another backbone. The coarsest map comes first."""

    def __init__(self, backbone: chainer.Link, widths: Sequence[int], depth: int) -> None:
        super().__init__()
        self._first_map, strides, _ = feature_maps(backbone, _V3_STRIDES[0])
        if strides[:3] != _V3_STRIDES:
            raise ValueError(f"YOLOv3 needs maps at the strides {_V3_STRIDES}, not {strides}")
        with self.init_scope():
            self.base = backbone
            self.lateral = chainer.ChainList(*(_unit(n, 1) for n in widths[1:]))
            self.heads = chainer.ChainList()
        for n in widths:
            layers = [(n, 1), *[(2 * n, 3), (n, 1)] * (depth - 1)]
            self.heads.append(chainer.ChainList(*(_unit(*layer) for layer in layers)))

    def forward(self, x: Variable) -> list[Variable]:
        maps: list[Variable] = []
        for h, head in zip(reversed(list(self.base(x))[self._first_map :][:3]), self.heads):
            if maps:
                coarser = self.lateral[len(maps) - 1](maps[-1])
                h = F.concat([F.unpooling_2d(coarser, 2, cover_all=False), h])
            for unit in head:
                h = unit(h)
            maps.append(h)
        return maps
