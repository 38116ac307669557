import os
import pickle
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from chainer_det.data import VOC, YOLO, annotated, scan_cache
from chainer_det.data.formats import voc, yolo
from chainer_det.data.validation import image_checks
from chainer_det.errors import UserError
from tests.support import blank_image, write

XML = """<annotation><size><width>100</width><height>80</height></size><object><name>cat</name>
<bndbox><xmin>{}</xmin><ymin>1</ymin><xmax>61</xmax><ymax>99</ymax></bndbox></object></annotation>"""


def label(kind, name, left):
    """Each version of a file is as long, and keeps its time of modification, as after `cp -p`."""
    text = (
        XML.format(left + 1)
        if kind == "xml"
        else f"0 {(left + 60) / 200:.2f} 0.6 {(60 - left) / 100:.2f} 1.2"
    )
    os.utime(write(f"data/labels/{name}.{kind}", text), (1000, 1000))


@pytest.fixture(params=["xml", "txt"])
def kind(request, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    monkeypatch.setattr(scan_cache, "MIN_FILES", 1)
    monkeypatch.setattr(scan_cache, "SETTLING_SECONDS", 0)
    write("data/data.yaml", "train: images\nnames: [cat]")
    for name in "ab":
        blank_image(f"data/images/{name}.png")
        label(request.param, name, 10)
    time.sleep(0.02)  # A tick of the file system's clock.
    return request.param


def scan(kind):
    dataset = VOC("data") if kind == "xml" else YOLO("data/data.yaml")
    problems = list(map(str, dataset.verify()))
    return [round(dataset.record(i).bbox[0, 1]) for i in range(len(dataset))], problems


def test_a_second_scan_opens_no_file_and_finds_the_same(kind):
    before = sorted(Path("data").rglob("*"))
    first = scan(kind)
    with (
        mock.patch.object(pickle, "loads", side_effect=AssertionError),
        mock.patch.object(pickle, "load", side_effect=AssertionError),
        mock.patch.object(voc, "read_xml", side_effect=AssertionError),
        mock.patch.object(yolo, "read_lines", side_effect=AssertionError),
        mock.patch.object(image_checks, "probe", side_effect=AssertionError),
    ):
        assert scan(kind) == first
    assert first[0] == [10, 10] and "clipped" in first[1][0]
    assert sorted(Path("data").rglob("*")) == before


def test_changes_are_noticed(kind):
    scan(kind)
    label(kind, "a", 20)
    assert scan(kind)[0] == [20, 10]
    blank_image("data/images/c.png")
    label(kind, "c", 30)
    assert scan(kind)[0] == [20, 10, 30]
    Path("data/images/b.png").write_bytes(b"broken")
    with pytest.raises(UserError, match=r"b\.png"):
        scan(kind)


def test_fingerprints_are_remembered_until_an_image_changes(kind):
    def prints():
        dataset = VOC("data") if kind == "xml" else YOLO("data/data.yaml")
        dataset.verify()
        return dataset.fingerprints()

    first = prints()
    with mock.patch.object(annotated, "of_files", side_effect=AssertionError):
        assert (prints() == first).all()
    with Image.open("data/images/b.png") as image:
        Image.new("RGB", image.size, "red").save("data/images/b.png")
    assert (prints() == first).tolist() == [True, False]


def test_a_damaged_or_unwritable_cache_only_costs_time(kind, monkeypatch):
    first = scan(kind)
    entries = list(Path("cache/chainer_det/scans").iterdir())
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-9])
    assert entries and scan(kind) == first
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath(write("a_file", "")))
    assert scan(kind) == first


def test_files_that_have_only_just_changed_are_not_remembered(kind, monkeypatch):
    monkeypatch.setattr(scan_cache, "SETTLING_SECONDS", 60)
    scan(kind)
    assert not Path("cache").exists()


@pytest.mark.parametrize("kind", ["txt"], indirect=True)
def test_outlines_and_names_that_are_no_utf8_come_back_from_the_cache(kind):
    name = os.fsdecode(b"caf\xe9")
    blank_image(f"data/images/{name}.png")
    write(f"data/labels/{name}.txt", "0 0.1 0.1 0.9 0.1 0.9 0.9")
    time.sleep(0.02)
    options = {"masks": True, "fields": ["outlines", "corners", "keypoints"]}
    first = YOLO("data/data.yaml", **options)
    with (
        mock.patch.object(yolo, "read_lines", side_effect=AssertionError),
        mock.patch.object(image_checks, "probe", side_effect=AssertionError),
    ):
        second = YOLO("data/data.yaml", **options)
    for field in options["fields"]:
        np.testing.assert_equal(*(vars(own.record(2).fields[field]) for own in (first, second)))
    assert second.record(2).id == name and second.mask(2).any()


def test_no_flipped_bit_changes_what_is_remembered(kind):
    def recall():
        return scan_cache.remembered("x", ["data/data.yaml"], None, lambda: {"n": np.arange(5)})

    recall()
    (entry,) = Path("cache/chainer_det/scans").iterdir()
    for position in range(0, entry.stat().st_size, 7):
        content = bytearray(entry.read_bytes())
        content[position] ^= 1
        entry.write_bytes(content)
        np.testing.assert_equal(recall(), {"n": np.arange(5)})
