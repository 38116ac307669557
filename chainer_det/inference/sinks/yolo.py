"""Writes YOLO's format in Ultralytics' layout. Its rows hold a shape, but no other field."""

import json
from collections.abc import Sequence

from chainer_det.inference.sinks.dataset import DatasetWriter, Labelled


class YOLOWriter(DatasetWriter):
    annotations = "labels"

    def _descriptions(self, label_names: Sequence[str]) -> dict[str, str]:
        # As JSON, which is YAML too, so that a class called `no` or `1.10` stays text.
        names = json.dumps(list(label_names), ensure_ascii=False)
        description = f"train: images\nval: images\nnc: {len(label_names)}\nnames: {names}\n"
        if task := self._keypoints:
            points = json.dumps(task.names, ensure_ascii=False)
            description += f"kpt_shape: [{len(task.names)}, 3]\nkpt_names:\n"
            description += "".join(f"  {label}: {points}\n" for label in range(len(label_names)))
            description += f"flip_idx: {list(task.mirrored)}\n" if task.mirrored else ""
        return {"data.yaml": description, **super()._descriptions(label_names)}

    def _write(self, image: Labelled) -> None:
        (height, width), lines = image.size, []
        for shape in image.shapes:
            left, top, right, bottom = shape.xyxy
            centre = ((left + right) / 2 / width, (top + bottom) / 2 / height)
            shares = (*centre, (right - left) / width, (bottom - top) / height)
            values = [f"{share:.8f}" for share in shares]
            if polygon := shape.polygon():
                values = [f"{x / width:.8f} {y / height:.8f}" for x, y in polygon]
            values += [f"{x / width:.8f} {y / height:.8f} {v}" for x, y, v in shape.keypoints or ()]
            lines.append(f"{shape.label} {' '.join(values)}\n")
        self._write_file(f"{self.annotations}/{image.stem}.txt", "".join(lines).encode())
