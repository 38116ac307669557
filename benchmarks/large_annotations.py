"""Reads a generated annotation file of COCO's size, and a tenth of it, beside pycocotools.

    python benchmarks/large_annotations.py

Also reports the memory that a loader worker holds for itself after an epoch's annotations.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

N_IMAGES, N_BOXES = 118_000, 860_000


def generate(folder: Path, n_images: int, n_boxes: int) -> None:
    """Polygons of 24 corners give the file COCO's bulk. The images are empty files."""
    rng = np.random.default_rng(0)
    images = [
        {"id": i, "file_name": f"{i:012}.jpg", "height": 480, "width": 640} for i in range(n_images)
    ]
    for image in images:
        (folder / str(image["file_name"])).touch()
    categories = [{"id": i + 1, "name": f"class {i}"} for i in range(80)]
    polygons = [json.dumps(rng.uniform(0, 480, (1, 48)).round(2).tolist()) for _ in range(100)]
    boxes = rng.uniform(2, 240, (n_boxes, 4)).round(2).tolist()
    rows = (
        f'{{"id": {id}, "image_id": {image}, "category_id": {id % 80 + 1}, "iscrowd": 0, '
        f'"bbox": {box}, "area": {box[2] * box[3]}, "segmentation": {polygons[id % 100]}}}'
        for id, (box, image) in enumerate(zip(boxes, rng.integers(n_images, size=n_boxes)))
    )
    head = json.dumps({"images": images, "categories": categories})[:-1]
    (folder / "all.json").write_text(f'{head}, "annotations": [{",".join(rows)}]}}')


def megabytes(file: str, field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self", file).read_text())
    assert found
    return int(found[1]) / 1024


def read(reader: str, path: str) -> None:
    from pycocotools import coco

    from chainer_det.data import COCO
    from chainer_det.data.loading.workers import WorkerPool

    before, started = megabytes("status", "VmRSS"), time.process_time()
    dataset = COCO(path) if reader == "chainer_det" else coco.COCO(path)
    seconds, peak = time.process_time() - started, megabytes("status", "VmHWM") - before
    line = f"{seconds:6.2f} CPU s, {peak:5.0f} MB"
    if reader == "chainer_det":

        def visit_all(_: None) -> float:
            for i in range(len(dataset)):
                dataset.usable_boxes(i)
            return megabytes("smaps_rollup", "Private_Dirty")

        pool = WorkerPool(visit_all, 1)
        pool.submit(None)
        line += f"; a worker's own memory: {pool.next_result():.0f} MB"
        pool.close()
    print(f"  {reader:12} {line}")


def main() -> None:
    for divisor in (10, 1):
        with tempfile.TemporaryDirectory() as folder:
            generate(Path(folder), N_IMAGES // divisor, N_BOXES // divisor)
            path = os.path.join(folder, "all.json")
            size = os.path.getsize(path) >> 20
            print(f"{N_IMAGES // divisor} images, {N_BOXES // divisor} boxes, {size} MB")
            for reader in ("chainer_det", "pycocotools"):
                output = subprocess.check_output(
                    [sys.executable, __file__, reader, path], text=True
                )
                print(output.splitlines()[-1], flush=True)


if __name__ == "__main__":
    read(*sys.argv[1:]) if sys.argv[1:] else main()
