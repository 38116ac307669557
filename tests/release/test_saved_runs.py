"""Runs that a release saved still predict, score and resume as they did then.

Their photos have 14 bits in 16 and come in augmented copies, so the results also depend on the
image reading and the Holdout split that the run trained with.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from chainer_det import load_detector
from tests.support import arrays, assert_same_arrays

ARCHIVES = sorted(Path(__file__).parent.glob("fixtures/*/*.tar.xz"))
ON_PHOTOS = [archive for archive in ARCHIVES if "legacy" not in archive.name]
BY_NAME = {archive.name.split(".")[0]: archive for archive in ARCHIVES}
TOLERANCE = 1e-3  # Another processor rounds differently.


def each(archives):
    names = [f"{archive.parent.name}-{archive.name.split('.')[0]}" for archive in archives]
    return pytest.mark.parametrize("project", archives, ids=names, indirect=True)


@pytest.fixture
def project(request):
    """Unpacks a project. Returns the overrides that say where its photos lie now."""
    assert request.param.stat().st_size < 300_000
    with tarfile.open(request.param) as archive:
        archive.extractall(filter="data")
    moved = ["weights=photos/start.npz"] if Path("photos/start.npz").exists() else []
    return ["data.train.root=photos", *moved] if request.param in ON_PHOTOS else []


def read(path):
    return json.loads(Path(path).read_text())


def assert_holds(found, expected, where=""):
    """`found` may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if "time" not in key and key not in ("advice", "file_name"):
                assert_holds(found[key], value, f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_holds(found[index], value, f"{where}/{index}")
    elif expected is None or isinstance(expected, str):
        assert found == expected, where
    else:
        assert found == pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE), where


def assert_same_detections(path, expected_path):
    # A classifier's rows once had a box that covered the image.
    has_boxes = "Classifier" not in Path("exp.yaml").read_text()
    assert all(("bbox" in row) == has_boxes for row in read(path))

    def by_image(rows):
        tables = {}
        for row in rows:
            values = [
                *np.divide(row["bbox"] if has_boxes else [], 100),
                row["category_id"],
                row["score"],
            ]
            tables.setdefault(Path(row["file_name"]).name, []).append(values)
        return tables

    found, expected = by_image(read(path)), by_image(read(expected_path))
    assert expected and found.keys() == expected.keys()
    for name, rows in expected.items():
        gaps = np.abs(np.array(rows)[:, None] - found[name]).max(axis=2)
        # Near ties in suppression may fall the other way.
        assert min((gaps.min(axis=axis) < TOLERANCE).mean() for axis in (0, 1)) >= 0.97


@each(ON_PHOTOS)
def test_it_predicts_the_same(project, cli):
    cli("predict", "run", min(Path("photos").rglob("*.png")), "--out=found", "--threshold=0")
    assert_same_detections("found/detections.json", "expected/predicted.json")
    if Path("expected/mask.png").exists():
        found, expected = map(Image.open, [*Path("found/masks").glob("*.png"), "expected/mask.png"])
        assert np.mean(np.asarray(found) == np.asarray(expected)) > 0.999


@each([BY_NAME["anchor_free"]])
def test_it_keeps_its_threshold_and_tiles(project):
    detector = load_detector("run")
    best = read("expected/scores.json")["best_f1"]["threshold"]
    assert detector.threshold().value == pytest.approx(best) != 0.5
    assert detector.tiles.size == 48


@each(ARCHIVES)
def test_it_scores_the_same_on_the_same_images(project, cli):
    assert_holds(
        json.loads(cli("eval", "run", "--json", *project).out), read("expected/scores.json")
    )
    if Path("expected/scored.json").exists():
        cli("eval", "run", "--out", "scored", *project)
        assert_same_detections("scored/detections.json", "expected/scored.json")


def scored_files(cli, *arguments):
    cli("eval", *arguments, "--out=scored")
    return {Path(row["file_name"]).name for row in read("scored/detections.json")}


def add_photos(count):
    photo, labels = min(Path("photos").rglob("*.png")), min(Path("photos").rglob("*.xml"))
    for n in range(count):
        size, rng = Image.open(photo).size, np.random.default_rng(n)
        Image.fromarray(rng.integers(0, 9999, (6, 6), "u2")).resize(size).save(
            photo.with_stem(f"new{n}")
        )
        labels.with_stem(f"new{n}").write_text(labels.read_text().replace(labels.stem, f"new{n}"))


@each([BY_NAME["ssd"], BY_NAME["anchor_free"]])
def test_it_never_scores_what_it_trained_on(project, cli):
    held = {Path(row["file_name"]).name for row in read("expected/scored.json")}
    assert scored_files(cli, "exp.yaml", "--weights=run/model.npz", *project) == held
    add_photos(10)
    assert scored_files(cli, "run", *project) == held
    cli("train", "run", "stop=[5,iteration]", *project, "--resume=latest")
    later = scored_files(cli, "run")
    assert later > held and all(name.startswith("new") for name in later - held)


@each([BY_NAME["ssd"], BY_NAME["anchor_free"]])
def test_it_asks_when_its_split_cannot_be_repeated(project, cli):
    for suffix in ("png", "xml"):
        for file in sorted(Path("photos").rglob(f"*.{suffix}"))[:3]:
            file.unlink()
    assert "data.overlap=allow" in cli("eval", "run", *project, status=2).err
    cli("eval", "run", "data.overlap=allow", *project)


@each(ARCHIVES)
@pytest.mark.parametrize("config", ["run/config.yaml", "exp.yaml"])
def test_it_resumes_to_the_same_weights(project, cli, config):
    cli("train", config, "stop=[6,iteration]", "out=run", *project, "--resume", "latest")
    assert_same_arrays(arrays("run/model.npz"), arrays("expected/resumed.npz"), TOLERANCE / 10)
    log, expected = read(max(Path("run").glob("log*"))), read("expected/resumed_log.json")
    assert [entry["iteration"] for entry in log] == [1, 2, 3, 4, 5, 6]
    for entry, expected_entry in zip(log, expected):
        assert_holds(entry, expected_entry)


@each([BY_NAME["finetune"]])
def test_it_keeps_its_recipe_through_several_resumes_and_beside_a_config(project, cli):
    scores = cli("eval", "exp.yaml", "--weights=run/model.npz", "--json", *project).out
    assert json.loads(scores)["ap"] == pytest.approx(read("expected/scores.json")["ap"], abs=1e-3)
    for end in (5, 6):
        cli("train", "exp.yaml", f"stop=[{end},iteration]", "out=run", *project, "--resume=latest")
    assert "Muon" not in Path("run/config.yaml").read_text()
    printed = cli("train", "exp.yaml", "weights=run/model.npz", "out=next", *project).all
    assert "model.refine=false" in printed and "Muon" in Path("next/config.yaml").read_text()


@each(ON_PHOTOS)
def test_its_saved_config_repeats_it(project, cli):
    cli("train", "run/config.yaml", "out=again", *project)
    assert_same_arrays(arrays("again/model.npz"), arrays("run/model.npz"), TOLERANCE / 10)


@each([BY_NAME["ssd"], BY_NAME["yolo"]])
def test_an_export_has_the_released_inputs_outputs_and_metadata(project, cli):
    cli("export", "run", "--out", "detector.onnx")
    model = onnx.load("detector.onnx")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert [value.name for value in model.graph.input] == ["image"]
    assert [value.name for value in model.graph.output] == ["boxes", "labels", "scores"]
    assert json.loads(metadata["label_names"]) == ["circle", "square"]
    assert metadata["format_version"] == "1"
