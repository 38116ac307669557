"""LabelMe: one JSON file an image."""

import json

from chainer_det.inference.sinks.base import DatasetWriter, Labelled


class LabelMeWriter(DatasetWriter):
    annotations = "images"  # LabelMe looks for each file beside its image.

    def _write(self, image: Labelled) -> None:
        shapes: list[dict[str, object]] = [
            {
                "label": box.name,
                "points": [box.xyxy[:2], box.xyxy[2:]],
                "group_id": None,
                "description": f"score {box.score:.3f}",
                "shape_type": "rectangle",
                "flags": {},
            }
            for box in image.boxes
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
