"""Prints what Datumaro and supervision read in the folders `coco`, `voc`, `yolo` and `labelme`.

This runs in `.venv-importers`, which does not have our package.
"""

import json

import datumaro
import supervision


def by_datumaro(kind, **options):
    dataset = datumaro.Dataset.import_from(kind, kind, **options)
    names = dataset.categories()[datumaro.AnnotationType.label]
    for item in dataset:
        boxes = [box for box in item.annotations if isinstance(box, datumaro.Bbox)]
        corners = [list(map(float, box.points)) for box in boxes]
        yield item.media.path, item.media.data, corners, [names[box.label].name for box in boxes]


def by_supervision(kind, *paths):
    dataset = getattr(supervision.DetectionDataset, f"from_{kind}")(*paths)
    for path, pixels, found in dataset:
        yield path, pixels, found.xyxy.tolist(), [dataset.classes[i] for i in found.class_id]


if __name__ == "__main__":
    readings = {
        "Datumaro coco": by_datumaro("coco"),
        "Datumaro voc": by_datumaro("voc", coordinate_mode="voc-one-based"),
        "Datumaro yolo": by_datumaro("yolo"),
        "supervision coco": by_supervision(
            "coco", "coco/images", "coco/annotations/instances_default.json"
        ),
        "supervision voc": by_supervision("pascal_voc", "voc/JPEGImages", "voc/Annotations"),
        "supervision yolo": by_supervision("yolo", "yolo/images", "yolo/labels", "yolo/data.yaml"),
        "supervision labelme": by_supervision("labelme", "labelme/images", "labelme/images"),
    }
    described = {
        reader: [
            dict(
                path=path,
                size=pixels.shape[:2],
                spread=int(pixels.max() - pixels.min()),
                xyxy=xyxy,
                names=names,
            )
            for path, pixels, xyxy, names in images
        ]
        for reader, images in readings.items()
    }
    print(json.dumps(described))
