"""Compares `detr` with the `transformers` library on COCO-style data: the AP, and the time.

    python benchmarks/detr.py DATA --peer PYTHON [--out runs/detr] [--threads 1]

DATA holds `val.json` and `images/`. PYTHON is the interpreter of an environment that has torch,
transformers and timm. Each side is one process, and pycocotools scores the detections of both.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

REPOSITORY, REVISION = "facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
MAX_AP_DIFFERENCE = 0.005


def run_transformers(data: Path, out: Path) -> None:
    import torch
    import transformers
    from PIL import Image

    processor = transformers.AutoImageProcessor.from_pretrained(REPOSITORY, revision=REVISION)
    model = transformers.DetrForObjectDetection.from_pretrained(REPOSITORY, revision=REVISION)
    rows, start = [], time.process_time()
    for entry in json.loads((data / "val.json").read_text())["images"]:
        image = Image.open(data / "images" / entry["file_name"]).convert("RGB")
        with torch.inference_mode():
            outputs = model(**processor(images=image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
        found["boxes"][:, 2:] -= found["boxes"][:, :2]
        rows += [
            {"image_id": entry["id"], "category_id": label, "bbox": box, "score": score}
            for label, box, score in zip(
                *(found[k].tolist() for k in ("labels", "boxes", "scores"))
            )
        ]
    versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
    print(f"{versions}: {time.process_time() - start:.0f} CPU seconds after loading")
    out.mkdir(parents=True, exist_ok=True)
    (out / "detections.json").write_text(json.dumps(rows))


def average_precision(annotations: Path, detections: Path) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        truth.dataset.setdefault("info", {})
        evaluation = COCOeval(truth, truth.loadRes(str(detections)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("--peer", metavar="PYTHON", help="without it, run only `transformers`")
    parser.add_argument("--out", type=Path, default=Path("runs/detr"))
    parser.add_argument("--threads", default="1")
    args = parser.parse_args()
    if not args.peer:
        return run_transformers(args.data, args.out)
    commands = {
        "chainer_det": [sys.executable, "-m", "chainer_det", "eval", "detr", f"data={args.data}"],
        "transformers": [args.peer, __file__, args.data],
    }
    environment = os.environ | {"OMP_NUM_THREADS": args.threads, "CUDA_VISIBLE_DEVICES": ""}
    results = []
    for name, command in commands.items():
        before = os.times()
        subprocess.run([*command, "--out", args.out / name], env=environment, check=True)
        _, _, user, system, elapsed = (now - then for now, then in zip(os.times(), before))
        ap = average_precision(args.data / "val.json", args.out / name / "detections.json")
        results.append((ap, user + system))
        print(f"{name}: AP {ap:.4f}, {user + system:.0f} CPU seconds, {elapsed:.0f} s", flush=True)
    (our_ap, our_time), (their_ap, their_time) = results
    if abs(our_ap - their_ap) > MAX_AP_DIFFERENCE or our_time > their_time:
        sys.exit("chainer_det is slower, or its AP differs")


if __name__ == "__main__":
    main()
