"""Writes YOLO's format in Ultralytics' layout. Its rows have no room for further fields."""

import json
from collections.abc import Sequence

from chainer_det.inference.sinks.dataset import DatasetWriter, Labelled


class YOLOWriter(DatasetWriter):
    annotations = "labels"

    def _descriptions(self, label_names: Sequence[str]) -> dict[str, str]:
        # As JSON, which is YAML too, so that a class called `no` or `1.10` stays text.
        names = json.dumps(list(label_names), ensure_ascii=False)
        description = f"train: images\nval: images\nnc: {len(label_names)}\nnames: {names}\n"
        return {"data.yaml": description, **super()._descriptions(label_names)}

    def _write(self, image: Labelled) -> None:
        (height, width), lines = image.size, []
        for shape in image.shapes:
            left, top, right, bottom = shape.xyxy
            centre = ((left + right) / 2 / width, (top + bottom) / 2 / height)
            shares = (*centre, (right - left) / width, (bottom - top) / height)
            lines.append(f"{shape.label} {' '.join(f'{share:.8f}' for share in shares)}\n")
        self._write_file(f"{self.annotations}/{image.stem}.txt", "".join(lines).encode())
