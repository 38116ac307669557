"""The docs' configs, commands and programs run, at a small size."""

import dataclasses
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from chainer_det import schema
from chainer_det.data import Shapes
from chainer_det.runtime.gpu_settings import GPUSettings
from tests.data.test_video import opencv_video
from tests.support import (
    ROOT,
    blank_image,
    descendants,
    experiment,
    started,
    train,
    wait_until,
    write,
)

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = ["model={pretrained: null, insize: 64, backbone: {type: Tiny, width: 2}}", "data.workers=0"]
SHAPES = ["data.train={type: Shapes, length: 4}", "data.valid={type: Shapes, length: 2}"]
OLD = """\
stop_trigger: [1, epoch]
dataset:
  train: {file: user_code.py, name: Points, batchsize: 4}
  valid: {file: user_code.py, name: Points, batchsize: 4}
model: {file: user_code.py, name: MLP}
loss: {module: chainer.links, name: Classifier}
optimizer: {method: SGD}
trainer_extension: []
"""
ROADS = """\
from chainer_det.data import Shapes

def Roads(split):
    return [(img, mask) for img, _, _, mask in Shapes(split, 2, 32, masks=True)[:]]
"""


def blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text())


def write_project():
    for i in range(4):
        name, (top, left, bottom, right) = f"BloodImage_{i:05}", Shapes().record(i).bbox[0]
        write("BCCD/JPEGImages/.keep", "")
        Image.fromarray(Shapes().pixels(i)).save(f"BCCD/JPEGImages/{name}.jpg")
        box = f"<xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
        write(
            f"BCCD/Annotations/{name}.xml",
            f"<annotation><object><name>cell</name><bndbox>{box}</bndbox></object></annotation>",
        )
    for split, numbers in (("train", "012"), ("val", "3")):
        write(f"BCCD/ImageSets/Main/{split}.txt", "\n".join(f"BloodImage_0000{n}" for n in numbers))
    shutil.copy(ROOT / "tests" / "user_code.py", ".")
    shutil.copytree(ROOT / "examples", "examples")
    outline = dict(id=1, image_id=1, category_id=1, segmentation=[[9, 9, 50, 9, 50, 40]])
    coco = dict(
        categories=[dict(id=1, name="cell")],
        annotations=[outline | dict(bbox=[9, 9, 41, 31])],
    )
    for split in ("train", "val", "test"):
        image = dict(id=1, file_name=blank_image(f"images/{split}.png").name, width=100, height=80)
        write(f"{split}.json", json.dumps(coco | {"images": [image]}))
    write("mine.py", ROADS)
    write("old.yml", OLD)
    experiment()


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, cli):
    write_project()
    opencv_video("street.mp4", [Shapes(size=64).pixels(0)] * 6)
    if page.stem in ("exporting", "labelling", "scoring", "tracking", "using", "video"):
        train("runs/first", "stop=[1,iteration]")
        train("runs/second", "stop=[2,iteration]")
    settings = []
    for language, text in blocks(page):
        if language == "yaml":
            whole = re.search(r"(?m)^(extends|model):", text)
            write("exp.yaml", text if whole else f"extends: quickstart\n{text}")
            settings = SMALL if "extends" in text else [] if whole else SMALL + SHAPES
            length = [] if "stop:" in text else ["stop=[2,iteration]"]
            cli(
                "train",
                "exp.yaml",
                *settings,
                *length,
                *(["stop.max_trigger=[1,epoch]"] * ("Early" in text)),
            )
        elif language == "python" and text.startswith("# mine.py"):
            write("mine.py", text)
        elif language == "python":
            exec(text, {})
        for line in text.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            if program == "chainer-det":
                trains = words[0] in ("train", "check", "tune") and words[1] != "old.yml"
                more = SHAPES if trains and words[1] != "exp.yaml" else settings * trains
                more = SMALL if any(word.startswith("data=") for word in words) else more
                cli(*words[:2], *["stop=[2,iteration]"] * trains, *words[2:], *more)
            else:
                assert program in ("make", "pip", "python", "mpiexec", "head"), line
                assert all((ROOT / word).exists() for word in words if word.endswith(".py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_is_the_registry(cli):
    assert (ROOT / "docs/components.md").read_text() == cli("list", "--markdown").out
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/config.md").read_text())
    keys = {field.name for field in dataclasses.fields(schema.Keys)} - {"data"} | {"extends"}
    keys |= {f"data.{field.name}" for field in dataclasses.fields(schema.DataKeys)}
    assert set(re.findall(r"`(.*?)`", "".join(rows))) == keys
    gpu_page = (ROOT / "docs/gpu.md").read_text()
    assert all(f"{k}: {str(v).lower()}" in gpu_page for k, v in vars(GPUSettings()).items())


def test_the_slurm_script_requeues_a_stopped_job_and_not_a_finished_one():
    (script,) = [
        text for language, text in blocks(ROOT / "docs/distributed.md") if language == "bash"
    ]
    write("bin/srun", '#!/bin/sh\nshift 2\nexec "$@" $LENGTH').chmod(0o755)
    write("bin/scontrol", '#!/bin/sh\necho "$@" >> requeued').chmod(0o755)
    path = f"{Path('bin').absolute()}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "SLURM_JOB_ID": "7", "LENGTH": "stop=[9999,iteration]"}
    experiment()
    with started(["bash", write("job.sh", script)], env=env) as job:
        wait_until(Path("runs/7/snapshot_iter_1").exists)
        os.kill(descendants(job.pid)[0], signal.SIGUSR1)
        assert job.wait(60) == 138
    subprocess.run(["bash", "job.sh"], env=env | {"LENGTH": "stop=[1,iteration]"}, check=True)
    assert Path("requeued").read_text() == "requeue 7\n"
