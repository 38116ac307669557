import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from chainercv.utils.bbox._nms_gpu_post import _nms_gpu_post

from build_support import edits, upstream
from tests.support import ROOT, logged, write


def run(*argv):
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_wheel_installs_in_a_clean_environment_and_trains_outside_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Imports would take long.

    def unwanted(folder, names):
        # The package has folders of these names too.
        outputs = ("build", "runs") if Path(folder) == ROOT else ()
        return shutil.ignore_patterns(".*", "__pycache__", *outputs)(folder, names)

    shutil.copytree(ROOT, "source", ignore=unwanted)
    run(sys.executable, "-m", "venv", "clean")
    run("clean/bin/pip", "wheel", "--no-deps", "./source")
    shutil.rmtree("source")
    (wheel,) = Path().glob("*.whl")
    notices = {
        f"{upstream.FOLDER}/{name}" for name in ("LICENSE.chainer", "LICENSE.chainercv", "NOTICE")
    }
    assert notices <= set(zipfile.ZipFile(wheel).namelist())
    run("clean/bin/pip", "install", "--no-compile", wheel)

    imports = "import chainer, chainercv, chainermn, chainer.testing, chainer_det.builder.trainer"
    assert run("clean/bin/python", "-W", "error", "-c", imports).stderr == ""
    write("exp.yaml", "extends: quickstart\nstop: [3, iteration]\nout: run\nkernels: stock")
    run("clean/bin/chainer-det", "train", "exp.yaml", "data.valid.length=2")
    assert logged("run", "iteration") == [3]
    assert "none: install the `mpi` extra" in run("clean/bin/chainer-det", "info").stdout
    run("clean/bin/pip", "uninstall", "--yes", "chainer_det")
    assert not list(Path("clean").glob("lib/*/site-packages/*chainer*"))
    shutil.rmtree("clean")


def test_an_sdist_with_other_content_is_refused(monkeypatch):
    monkeypatch.setenv(
        "CHAINER_DET_SDISTS", str(write("sdists/chainer-7.8.1.tar.gz", "other").parent)
    )
    with pytest.raises(SystemExit, match="is not the published file"):
        upstream.bundle_upstream(Path("site"))


def test_an_edit_that_does_not_match_fails_the_build(monkeypatch):
    monkeypatch.setattr(edits, "EDITS", [edits.Edit(write("a.py", "x = 1").name, "y", "z")])
    with pytest.raises(SystemExit, match="matched 0 times"):
        edits.apply_edits(Path())


def test_the_stand_in_for_chainercvs_compiled_module():
    overlaps = np.zeros((70, 2), np.uint64)
    overlaps[0] = [1 << 1 | 1 << 63, 1 << 5]  # Box 0 suppresses 1, 63 and 69.
    overlaps[1] = [1 << 2, 0]
    selection, n = _nms_gpu_post(overlaps.ravel(), 70, 64, 2)
    assert sorted(set(range(70)) - set(selection[:n])) == [1, 63, 69]
