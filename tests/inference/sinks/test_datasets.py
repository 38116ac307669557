"""`predict --format` writes a dataset that reads back as the detections."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from chainer_det import load_config
from chainer_det.builder.datasets import build_data
from chainer_det.data import Shapes
from chainer_det.models.ssd.network import SSD
from chainer_det.outputs import MANIFEST, Outputs
from chainer_det.runtime.world import Alone
from chainer_det.structures.samples import Prediction
from tests.commands.test_outputs import file_size_limit
from tests.support import ROOT, blank_image, experiment, write

FORMATS = ["coco", "voc", "yolo", "csv", "labelme"]
NAMES = ["zebra", "=1+1", "no", 'a <b>, "c"', "été"]
IMPORTERS = ROOT / ".venv-importers/bin/python"
BOXES = np.array([[0, 1.25, 20.5, 30], [5, 6, 17, 18], [2, 3, 9, 8]], np.float32)


@pytest.fixture
def predict(cli, run, monkeypatch):
    """With a model that finds `BOXES` in any image but a black one."""

    def detect(self, images):
        found = Prediction.of(BOXES, np.array([4, 1, 3], np.int32), np.full(3, 0.9, np.float32))
        return [found if image.max() > 9 else Prediction() for image in images]

    monkeypatch.setattr(SSD, "detect", detect)
    with np.load(run / "model.npz") as arrays:
        np.savez("stock.npz", **arrays)
    model = experiment().read_text().split("data:")[0]
    write("model.yaml", f"{model}data: {{classes: {json.dumps(NAMES)}}}")
    return lambda *args, **options: cli(
        "predict", "model.yaml", "--weights", "stock.npz", "--out", "out", *args, **options
    )


def read_back(folder="out"):
    config = load_config("exp.yaml", [f"data.train={folder}", "data.valid=null"])
    return build_data(config, Alone()).datasets["train"]


def video(path, n_frames):
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"mp4v"), 25, (48, 32))
    for i in range(n_frames):
        writer.write(np.full((32, 48, 3), 200 - 5 * i, np.uint8))
    writer.release()


@pytest.mark.parametrize("kind", FORMATS)
def test_the_dataset_reads_back(predict, kind):
    odd = os.fsdecode(b"pictures/\xff\\.png")
    names = ["pictures/train/a.jpg", "pictures/valid/a.png", "pictures/=é b.jpg", odd]
    for number, name in enumerate(names):
        blank_image(name, 40 + number, 30)
    Image.new("RGB", (33, 34)).save("pictures/empty.png")
    video("pictures/clip.mp4", 2)
    predict(blank_image("earlier.png"), "--format", kind)
    predict("pictures", "--format", kind)
    Path("moved").mkdir()
    for folder in ("pictures", "out"):
        shutil.move(folder, "moved")

    dataset = read_back("moved/out")
    records = {Path(r.file).read_bytes(): r for r in map(dataset.record, range(len(dataset)))}
    assert list(dataset.label_names) == NAMES and len(dataset) == 7
    empty = records.pop(Path("moved/pictures/empty.png").read_bytes())
    assert empty.size == (34, 33) and not len(empty.bbox)
    for record in records.values():
        np.testing.assert_allclose(record.bbox, BOXES, atol=1e-3)
        assert record.label.tolist() == [4, 1, 3]
    for name in names:
        del records[Path("moved", name).read_bytes()]
    frames = [record.file for record in records.values()]
    assert sorted(Path(file).name for file in frames) == ["clip_000000.jpg", "clip_000001.jpg"]
    assert all(np.ptp(cv2.imread(file)) < 9 for file in frames)  # Nothing is drawn on them.
    if kind == "coco":
        assert len(COCO("moved/out/annotations/instances_default.json").anns) == 18
    if kind == "csv":
        with open("moved/out/annotations.csv", encoding="utf-8") as file:
            assert not [cell for row in csv.reader(file) for cell in row if cell.startswith("=")]


@pytest.mark.parametrize("kind", ["coco", "voc", "csv", "labelme"])
def test_a_further_field_is_written_and_the_dataset_still_reads(predict, monkeypatch, kind):
    found = Prediction.of(BOXES, np.int32([4, 1, 3]), np.float32([0.7, 0.8, 0.9])).instances
    found = found.replace(ripeness=np.array([[-71, 1], [-82, 2], [-93, 3]]))
    monkeypatch.setattr(SSD, "detect", lambda _, images: [Prediction(found[:0]), Prediction(found)])
    predict(blank_image("a.png"), blank_image("b.png"), "--format", kind)
    rows = json.loads(Path("out/detections.json").read_text())
    assert [row["ripeness"][0] for row in rows] == [-93, -82, -71]
    texts = [text for file, text in contents("out").items() if file.suffix != ".png"]
    assert any(re.search(rb"(?s)ripeness.*-93.*-82.*-71", text) for text in texts)
    np.testing.assert_allclose(read_back().record(1).bbox, BOXES[::-1], atol=1e-3)


@pytest.mark.parametrize("exif", ["apply", "ignore"])
def test_boxes_stay_on_the_pixels_that_the_model_saw(predict, exif):
    image, tags = Image.fromarray(Shapes("exif", 1, 64).pixels(0)[:40]), Image.Exif()
    tags[0x0112] = 6
    image.save("a.png", exif=tags)
    config = Path("model.yaml")
    config.write_text(config.read_text().replace("data: {", f"data: {{exif: {exif}, "))
    predict("a.png", "--format", "yolo", "--no-pictures")
    dataset, seen = read_back(), np.rot90(image, -1) if exif == "apply" else np.asarray(image)
    np.testing.assert_array_equal(dataset.pixels(0), seen)
    np.testing.assert_allclose(dataset.record(0).bbox, BOXES, atol=1e-3)


@pytest.mark.skipif(not IMPORTERS.exists(), reason="`make test` installs Datumaro and supervision")
def test_datumaro_and_supervision_read_the_same_boxes_on_clean_images(predict):
    """Each image is of one grey, and the first box ends at its right edge."""
    grey, tags = Image.new("L", (30, 21), 99).convert("RGB"), Image.Exif()
    tags[0x0112] = 6
    Path("in/train").mkdir(parents=True)
    for name in ("a.png", "train/a.JPG", "#é b.1.png", "c.ppm"):
        grey.save(f"in/{name}")
    grey.rotate(90, expand=True).save("in/turned.jpg", exif=tags)
    Image.new("RGB", (30, 21)).save("in/empty.png")
    for kind in ("coco", "voc", "yolo", "labelme"):
        predict("in", "--format", kind, "--out", kind, "--pictures", f"{kind}_drawn")
    assert np.ptp(cv2.imread("yolo_drawn/a.png"))
    script = Path(__file__).with_name("import_elsewhere.py")
    readings = json.loads(subprocess.check_output([IMPORTERS, "-I", script]))
    assert len(readings) == 7
    for reader, images in readings.items():
        assert [(i["size"], i["spread"]) for i in images] == [([21, 30], 0)] * 6, reader
        for image in images:
            if Path(image["path"]).stem == "empty":
                assert not image["names"], reader
                continue
            found = dict(zip(image["names"], image["xyxy"]))
            assert sorted(image["names"]) == sorted(NAMES[i] for i in (4, 1, 3)), reader
            corners = [found[NAMES[i]] for i in (4, 1, 3)]
            np.testing.assert_allclose(corners, BOXES[:, [1, 0, 3, 2]], 0, 1e-3, err_msg=reader)
    # LabelMe opens every image below a folder, and looks for its labels beside it.
    opened = [
        file for file in Path("labelme").rglob("*") if file.suffix.lower() in (".png", ".jpg")
    ]
    assert len(opened) == 6
    for file in opened:
        assert json.loads(file.with_suffix(".json").read_text())["imagePath"] == file.name


def test_voc_coordinates_stay_inside_the_image(predict):
    predict(blank_image("a.png", 30, 20), "--format", "voc")
    box = ElementTree.parse("out/Annotations/a.xml").find("object/bndbox")
    assert [float(corner.text) for corner in box] == [2.25, 1, 30, 20]
    np.testing.assert_allclose(read_back().record(0).bbox[0], [0, 1.25, 20, 30])


def test_no_picture_gets_into_a_dataset(predict):
    blank_image("in/a.png")
    refusal = predict("in", "--format", "yolo", "--pictures", "out/drawn", status=2)
    assert "outside out" in refusal.err
    predict("in")
    assert "out/a.png exists" in predict("in", "--format", "yolo", status=2).err
    for _ in range(2):
        predict("in", "--format", "yolo", "--out", "in/set", "--pictures", "in/drawn")
        assert [file.name for file in Path("in/set").rglob("*.png")] == ["a.png"]


# What version 0.1.0 wrote for the box x 2 to 12 and y 5 to 15, in an image of 40 by 20 pixels.
EARLIER_LAYOUTS = {
    "coco": {
        "images/a.png": None,
        "annotations.json": """{"info": {}, "licenses": [],
            "images": [{"id":0,"file_name":"images/a.png","width":40,"height":20}],
            "categories": [{"id":1,"name":"z","supercategory":""},{"id":2,"name":"b","supercategory":""}],
            "annotations": [{"id":1,"image_id":0,"category_id":2,"bbox":[2.0,5.0,10.0,10.0],"area":100.0,"iscrowd":0,"segmentation":[]}]}""",
    },
    "voc": {
        "JPEGImages/a.png": None,
        "Annotations/a.xml": """<annotation><folder>JPEGImages</folder><filename>a.png</filename>
            <size><width>40</width><height>20</height><depth>3</depth></size><segmented>0</segmented>
            <object><name>b</name><pose>Unspecified</pose><truncated>0</truncated><difficult>0</difficult>
            <bndbox><xmin>3.0</xmin><ymin>6.0</ymin><xmax>13.0</xmax><ymax>16.0</ymax></bndbox></object></annotation>""",
    },
    "yolo": {
        "images/a.png": None,
        "labels/a.txt": "1 0.17500000 0.50000000 0.25000000 0.50000000\n",
        "data.yaml": 'train: images\nval: images\nnc: 2\nnames: ["z", "b"]\n',
    },
    "csv": {
        "annotations.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\r\n../a.png,40,20,b,2.0,5.0,12.0,15.0\r\n"
    },
    "labelme": {
        "json/a.json": """{"version": "5.0.1", "flags": {}, "shapes": [{"label": "b",
            "points": [[2.0, 5.0], [12.0, 15.0]], "group_id": null, "description": "score 0.900",
            "shape_type": "rectangle", "flags": {}}],
            "imagePath": "../../a.png", "imageData": null, "imageHeight": 20, "imageWidth": 40}"""
    },
}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_folder_of_the_earlier_layout_still_reads(kind):
    experiment()
    original, outputs = blank_image("a.png", 40, 20), Outputs("predict")
    files = EARLIER_LAYOUTS[kind] | ({} if kind == "coco" else {"classes.txt": "z\nb\n"})
    for name, text in files.items():
        if text is None:
            Path("out", name).parent.mkdir(parents=True)
            Path("out", name).symlink_to("../../a.png")
        else:
            outputs.write(Path("out", name), text.encode())
    row = dict(
        image_id=0,
        file_name="a.png",
        category_id=1,
        category_name="b",
        bbox=[2, 5, 10, 10],
        score=0.9,
    )
    outputs.write(Path("out/detections.json"), json.dumps([row]).encode())
    outputs.write(Path("out/drawn/a.png"), original.read_bytes())
    dataset = read_back()
    assert len(dataset) == 1 and list(dataset.label_names) == ["z", "b"]
    record = dataset.record(0)
    assert original.samefile(record.file) and record.label.tolist() == [1]
    np.testing.assert_allclose(record.bbox, [[5, 2, 15, 12]], atol=1e-3)


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {f: f.read_bytes() for f in files if f.name not in (MANIFEST, "detections.json")}


@pytest.mark.parametrize("kind", ["coco", "voc", "labelme"])
def test_a_failed_write_keeps_the_earlier_dataset(predict, kind):
    predict(blank_image("earlier.png"), "--format", kind)
    before = contents("out")
    files = blank_image("small.png"), blank_image("large.bmp", 200, 200)
    with file_size_limit(20_000):
        printed = predict(*files, "--format", kind, status=1)
    assert "cannot write" in printed.err and "large.bmp" in printed.err
    assert contents("out") == before
    rows = json.loads(Path("out/detections.json").read_text())
    assert {row["file_name"] for row in rows} == {"small.png"}


def test_a_label_that_is_corrected_during_a_run_is_kept(predict, monkeypatch):
    predict(blank_image("a.png"), "--format", "yolo")
    detect, label = SSD.detect, Path("out/labels/a.txt")
    expected = contents("out") | {label: b"mine"}
    monkeypatch.setattr(SSD, "detect", lambda *args: (label.write_text("mine"), detect(*args))[1])
    assert "in the meantime" in predict(blank_image("b.png"), "--format", "yolo", status=1).err
    assert contents("out") == expected


def test_corrected_labels_are_kept(predict):
    predict(blank_image("a.png"), "--format", "yolo")
    write("out/labels/a.txt", "0 0.5 0.5 0.1 0.1\n")
    assert "a.txt exists" in predict("a.png", "--format", "yolo", status=2).err
    assert "only one dataset" in predict("a.png", "--format", "coco", status=2).err
    assert read_back().record(0).label.tolist() == [0]


@pytest.mark.parametrize("kind", ["coco", "csv", "voc"])
@pytest.mark.parametrize("by_signal", [True, False])
def test_a_stopped_run_leaves_a_valid_dataset(predict, monkeypatch, kind, by_signal):
    detect, calls = SSD.detect, []

    def stopping(self, images):
        calls.append(None)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGTERM) if by_signal else 1 / 0
        return detect(self, images)

    monkeypatch.setattr(SSD, "detect", stopping)
    video("v.mp4", 24)
    predict("v.mp4", "--format", kind, "--no-pictures", status=143 if by_signal else 1)
    assert len(read_back()) == (16 if by_signal else 8)
