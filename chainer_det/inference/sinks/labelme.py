"""Writes LabelMe's format: one JSON file for each image."""

import json

from chainer_det.inference.sinks.dataset import DatasetWriter, Labelled


class LabelMeWriter(DatasetWriter):
    annotations = "images"  # LabelMe looks for each file beside its image.

    def _write(self, image: Labelled) -> None:
        shapes: list[dict[str, object]] = [
            {
                "label": shape.name,
                "points": [shape.xyxy[:2], shape.xyxy[2:]],
                "group_id": None,
                "description": f"score {shape.score:.3f}",
                "shape_type": "rectangle",
                "flags": {},
            }
            | ({"attributes": shape.fields} if shape.fields else {})
            for shape in image.shapes
        ]
        content: dict[str, object] = {
            "version": "5.0.1",
            "flags": {},
            "shapes": shapes,
            "imagePath": image.name,
            "imageData": None,
            "imageHeight": image.size[0],
            "imageWidth": image.size[1],
        }
        text = json.dumps(content, indent=2)
        self._write_file(f"{self.annotations}/{image.stem}.json", text.encode())
