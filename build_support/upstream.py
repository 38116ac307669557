"""Fetches, verifies and unpacks the upstream sdists into one private folder of the wheel."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from build_support.edits import apply_edits

FOLDER = "_chainer_det_upstream"
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Sdist:
    name: str
    version: str
    sha256: str
    packages: tuple[str, ...]

    @property
    def filename(self) -> str:
        return f"{self.name}-{self.version}.tar.gz"


SDISTS = (
    Sdist(
        "chainer",
        "7.8.1",
        "179f06176f8d7a42385bc7811956db04e68213cfe30f5081491b9e2b6ff70de8",
        ("chainer", "chainermn", "chainerx"),
    ),
    Sdist(
        "chainercv",
        "0.13.1",
        "84214bd2fc191dacd73a95342ac45ded36232fc588825458752ec57df5e97ded",
        ("chainercv",),
    ),
)

NOTICE = """\
This folder holds patched copies of Chainer 7.8.1 (with ChainerMN) and ChainerCV 0.13.1.
chainer_det's build_support/edits.py lists every change. Both are under the MIT licence:
see LICENSE.chainer and LICENSE.chainercv.
"""


def bundle_upstream(site: Path) -> None:
    """Put the patched packages under `site`, with a .pth file that makes them importable."""
    target = site / FOLDER
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("CHAINER_DET_SDISTS") or _download(Path(scratch)))
        for sdist in SDISTS:
            _unpack(sdist, folder / sdist.filename, target)
    apply_edits(target)
    # ChainerCV's sdist lacks its licence file; the terms are Chainer's.
    terms = "Permission" + (target / "LICENSE.chainer").read_text().split("Permission", 1)[1]
    (target / "LICENSE.chainercv").write_text(
        f"The MIT License\n\nCopyright (c) 2017 Preferred Networks, Inc.\n\n{terms}"
    )
    (target / "NOTICE").write_text(NOTICE)
    (site / f"{FOLDER}.pth").write_text(f"{FOLDER}\n")


def _download(folder: Path) -> Path:
    requirements = folder / "requirements.txt"
    requirements.write_text(
        "".join(f"{s.name}=={s.version} --hash=sha256:{s.sha256}\n" for s in SDISTS)
    )
    path = filter(None, [str(HERE / "standin"), os.environ.get("PYTHONPATH")])
    flags = ["--no-deps", "--require-hashes", "--no-build-isolation", "--use-pep517"]
    result = subprocess.run(
        [sys.executable, "-m", "pip", "download", *flags, "-r", requirements, "-d", folder],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(path), "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        names = " and ".join(s.filename for s in SDISTS)
        raise SystemExit(
            f"{result.stdout}{result.stderr}\nCould not download {names}. Set PIP_INDEX_URL to "
            "your package index, or CHAINER_DET_SDISTS to a folder that holds both files."
        )
    return folder


def _unpack(sdist: Sdist, archive: Path, target: Path) -> None:
    if not archive.is_file():
        raise SystemExit(f"{archive} is missing; CHAINER_DET_SDISTS must hold {sdist.filename}.")
    if hashlib.sha256(archive.read_bytes()).hexdigest() != sdist.sha256:
        raise SystemExit(f"{archive} is not the published file: its SHA-256 must be {sdist.sha256}")
    with tarfile.open(archive) as tar:
        for member in tar:
            parts = PurePosixPath(member.name).parts[1:]
            if parts == ("LICENSE",):
                destination = target / f"LICENSE.{sdist.name}"
            elif member.name.endswith(".py") and parts[0] in sdist.packages:
                destination = target.joinpath(*parts)
            else:
                continue
            if source := tar.extractfile(member):
                destination.parent.mkdir(parents=True, exist_ok=True)
                destination.write_bytes(source.read())
