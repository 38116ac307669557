"""Adds the patched Chainer packages and the bundled configs to the build."""

import shutil
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT))

from build_support.upstream import bundle_upstream  # noqa: E402


class BuildWithUpstream(build_py):
    def run(self) -> None:
        if self.editable_mode:
            # An editable wheel holds only what lands in `install_lib`.
            bundle_upstream(Path(self.get_finalized_command("install").install_lib))
            return
        # A build folder left by an earlier install may hold files that have since been removed.
        package = Path(self.build_lib, "chainer_det")
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        shutil.copytree(ROOT / "configs", package / "configs")
        bundle_upstream(Path(self.build_lib))


setup(cmdclass={"build_py": BuildWithUpstream})
