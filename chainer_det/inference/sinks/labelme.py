"""Writes LabelMe's format: one JSON file for each image."""

import json

from chainer_det.inference.sinks.dataset import DatasetWriter, Labelled


class LabelMeWriter(DatasetWriter):
    annotations = "images"  # LabelMe looks for each file beside its image.

    def _write(self, image: Labelled) -> None:
        shapes: list[dict[str, object]] = []
        names = self._keypoints.names if self._keypoints else ()
        for number, shape in enumerate(image.shapes):
            polygon = shape.polygon()
            entry: dict[str, object] = {
                "label": shape.name,
                "points": polygon or [shape.xyxy[:2], shape.xyxy[2:]],
                "group_id": number if names else None,
                "description": f"score {shape.score:.3f}",
                "shape_type": "polygon" if polygon else "rectangle",
                "flags": {},
            }
            shapes.append(entry | ({"attributes": shape.fields} if shape.fields else {}))
            shapes += [
                entry | {"label": name, "points": [[x, y]], "shape_type": "point"}
                for name, (x, y, visibility) in zip(names, shape.keypoints or ())
                if visibility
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
