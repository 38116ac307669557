"""A build backend that answers from PKG-INFO.

`pip download` prepares metadata for every sdist, and upstream's setup.py no longer runs.
"""

import shutil
from email.parser import BytesHeaderParser
from pathlib import Path


class _PkgInfoBackend:
    @staticmethod
    def prepare_metadata_for_build_wheel(
        metadata_directory: str, config_settings: object = None
    ) -> str:
        info = BytesHeaderParser().parsebytes(Path("PKG-INFO").read_bytes())
        folder = Path(metadata_directory, f"{info['Name']}-{info['Version']}.dist-info")
        folder.mkdir()
        shutil.copy("PKG-INFO", folder / "METADATA")
        return folder.name


__legacy__ = _PkgInfoBackend
