"""Writes Pascal VOC's format: one XML file for each image."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from xml.etree import ElementTree

from chainer_det.inference.sinks.dataset import DatasetWriter, Labelled

_LIST = "ImageSets/Main/default.txt"  # Datumaro reads only the images that a list names.


class VOCWriter(DatasetWriter):
    annotations = "Annotations"
    image_folder = "JPEGImages"
    holds_shapes = False
    more_parts = (_LIST,)

    def _descriptions(self, label_names: Sequence[str]) -> dict[str, str]:
        # Without this, Datumaro knows only VOC's own twenty classes.
        meta = json.dumps({"labels": list(label_names)})
        return {"dataset_meta.json": f"{meta}\n", **super()._descriptions(label_names)}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        with self._outputs.stage(self._folder / _LIST) as self._list:
            yield

    def _write(self, image: Labelled) -> None:
        size = {"width": image.size[1], "height": image.size[0], "depth": 3}
        fields = {"folder": self.image_folder, "filename": image.name}
        root = _element(
            "annotation", {**fields, "size": size, "segmented": 0, "maxima": "inclusive"}
        )
        for shape in image.shapes:
            # VOC names the first and the last pixel, counted from 1.
            maxima = [max(value, 1) for value in shape.xyxy[2:]]
            corners = [min(round(value + 1, 3), last) for value, last in zip(shape.xyxy, maxima)]
            corners += maxima
            bndbox = dict(zip(("xmin", "ymin", "xmax", "ymax"), corners))
            flags = {"pose": "Unspecified", "truncated": 0, "difficult": 0}
            root.append(
                entry := _element("object", {"name": shape.name, **flags, "bndbox": bndbox})
            )
            if shape.fields:  # As CVAT writes them.
                pairs = ({"name": name, "value": value} for name, value in shape.fields.items())
                attributes = ElementTree.SubElement(entry, "attributes")
                attributes.extend(_element("attribute", pair) for pair in pairs)
        ElementTree.indent(root)
        content = ElementTree.tostring(root, "utf-8") + b"\n"
        self._write_file(f"{self.annotations}/{image.stem}.xml", content)
        self._list.write(f"{image.stem}\n".encode())


def _element(tag: str, content: object) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    if isinstance(content, Mapping):
        element.extend(_element(*item) for item in content.items())
    else:
        element.text = str(content)
    return element
