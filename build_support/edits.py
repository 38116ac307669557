"""Lists every change to the upstream sources. An edit that does not match fails the build."""

import io
import re
import tokenize
import warnings
from pathlib import Path
from typing import NamedTuple


class Edit(NamedTuple):
    file: str
    pattern: str
    replacement: str
    n_matches: int = 1


FCIS = "chainercv/experimental/links/model/fcis"
FLOAT16_HEADER = r"""
float16_header = '#include <cupy/float16.cuh>\\n' if _cupy_major >= 14 else ''
"""
LAZY = "from chainer._lazy import Lazy"
LAZY_SPECIAL = "special = Lazy('scipy.special')"
LAZY_TESTING = """\
def __getattr__(name):
    if name not in ('product', 'product_dict', 'run_module'):
        raise AttributeError(name)
    import chainer.testing
    return getattr(chainer.testing, name)

"""
# Importing ChainerCV used to make `chainer.testing` available.
LAZY_SUBMODULE = """

def __getattr__(name):
    if name != 'testing':
        raise AttributeError("module 'chainer' has no attribute %r" % name)
    import chainer.testing
    return chainer.testing
"""

EDITS = (
    # pkg_resources has left setuptools, and numpy.distutils has left NumPy. The checks that used
    # them only warned about Python 3.5, Apple's old BLAS and CuPy 8.
    Edit("chainer/_environment_check.py", r"(?s)\A.*", "def check():\n    pass\n"),
    Edit("chainercv/__init__.py", r"import pkg_resources\n", ""),
    Edit("chainercv/__init__.py", r"pkg_resources\.get_distribution.*", "'0.13.1'"),
    *(
        Edit(f"chainer/testing/{name}.py", pattern, replacement, count)
        for name, uses in (("helper", 2), ("doctest_helper", 1))
        for pattern, replacement, count in (
            (r"import pkg_resources", "from chainer.testing import _requirements", 1),
            (r"pkg_resources\.WorkingSet\(\)", "_requirements", uses),
            (r"pkg_resources\.ResolutionError", "ImportError", uses),
        )
    ),
    # distutils left Python in 3.12.
    Edit("chainercv/utils/download.py", r"from distutils\.util import strtobool\n", ""),
    Edit(
        "chainercv/utils/download.py",
        r"strtobool\((.*)\):",
        r"\1.lower() in ('y', 'yes', 't', 'true', 'on', '1'):",
    ),
    # NumPy 2 removed these names.
    Edit(
        "chainer/functions/array/as_strided.py",
        r"np\.sctypes\['int'\]",
        "(np.int8, np.int16, np.int32, np.int64)",
    ),
    Edit(
        "chainer/functions/array/as_strided.py",
        r"gy\.dtype not in np\.sctypes\['float'\]",
        "gy.dtype.kind != 'f'",
    ),
    Edit("chainer/functions/array/resize_images.py", r"numpy\.float\b", "float", 6),
    Edit(f"{FCIS}/fcis_train_chain.py", r"np\.int\b", "int"),
    Edit(f"{FCIS}/utils/proposal_target_creator.py", r"np\.int\b", "int", 2),
    # NumPy 2 stacks sequences only, not generators.
    *(
        Edit(
            f"chainercv/links/model/fpn/{name}.py",
            r"(xp\.array\(\(l,\) \* len\(rois\[l\]\)\) for l in range\(n_level\))",
            r"[\1]",
        )
        for name in ("bbox_head", "mask_head")
    ),
    # In NumPy 2, copy=False raises where a copy is needed.
    Edit(
        "chainermn/communicators/_memory_utility.py",
        r"xp\.array\(v, copy=False, ",
        "xp.asarray(v, ",
    ),
    # CuPy 13 does not find the CUDA libraries that pip installs, and Chainer then sees no GPU.
    Edit(
        "chainer/backends/cuda.py",
        r"(?m)^try:\n    import cupy\n",
        "try:\n    from chainer_det.runtime import cuda_libraries\n    cuda_libraries.preload()\n"
        "except ImportError:\n    pass\n\ntry:\n    import cupy\n",
    ),
    # CuPy 14 has no cuDNN bindings, so the advice to reinstall it would be wrong.
    Edit("chainer/backends/cuda.py", r"if \(not cudnn_enabled and", r"\g<0> _cupy_major < 14 and"),
    # CuPy 14 no longer includes float16 in every kernel.
    Edit("chainer/backends/cuda.py", r"\Z", FLOAT16_HEADER),
    Edit(
        "chainermn/communicators/_memory_utility.py",
        r"chainer\.cuda\.raw\(",
        r"\g<0>chainer.backends.cuda.float16_header + ",
        2,
    ),
    Edit(
        "chainer/training/updaters/multiprocess_parallel_updater.py",
        r"'_memcpy_(gather|scatter)',",
        r"\g<0> preamble=cuda.float16_header,",
        2,
    ),
    # These spellings are deprecated, and warn.
    Edit("chainer/backends/cuda.py", r"(import|cudnn =) cupy\.cudnn", r"\1 cupyx.cudnn", 2),
    *(
        Edit(f"chainer/functions/array/spatial_transformer_{name}.py", r"cupy\.cudnn", "cudnn")
        for name in ("grid", "sampler")
    ),
    Edit("chainer/dataset/convert.py", r"array\.shape, shape\)", "array.shape, out=shape)"),
    # ChainerCV overrides these two methods, so importing it warned.
    Edit(
        "chainer/device_resident.py",
        r"    @utils\.final\(action=DeprecationWarning\)\n(?=    def to_[cg]pu)",
        "",
        2,
    ),
    Edit("chainer/iterators/multiprocess_iterator.py", r"setDaemon\(True\)", "daemon = True"),
    *(
        Edit(f"chainercv/datasets/ade20k/ade20k_{name}_dataset.py", "is 'auto'", "== 'auto'")
        for name in ("test_image", "semantic_segmentation")
    ),
    # SciPy, pytest and Matplotlib took half of the import time, so they wait until they are used.
    *(
        Edit(f"chainer/{name}.py", rf"(?m)^    {statement}$", f"    {LAZY}; {assignment}")
        for name, statement, assignment in (
            *(
                (f"functions/math/{name}", "from scipy import special", LAZY_SPECIAL)
                for name in ("erfinv", "erfcinv", "erfcx", "ndtri")
            ),
            (
                "functions/math/sparse_matmul",
                "from scipy import sparse",
                "sparse = Lazy('scipy.sparse')",
            ),
            ("datasets/svhn", "from scipy import io", "io = Lazy('scipy.io')"),
            ("distributions/multivariate_normal", "import scipy.linalg", "scipy = Lazy('scipy')"),
        )
    ),
    Edit(
        "chainercv/extensions/vis_report/detection_vis_report.py",
        r"import matplotlib  # NOQA",
        f"{LAZY}; Lazy('matplotlib')",
    ),
    Edit(
        "chainercv/utils/testing/parameterized.py",
        r"from chainer import testing",
        f"{LAZY}; testing = Lazy('chainer.testing')",
    ),
    Edit("chainercv/utils/testing/__init__.py", r"(from chainer\.testing .*\n){3}", LAZY_TESTING),
    Edit("chainer/__init__.py", r"\Z", LAZY_SUBMODULE),
)

NEW_FILES = {
    "chainer/_lazy.py": """\
import importlib.util


class Lazy:
    def __init__(self, name):
        if importlib.util.find_spec(name.partition('.')[0]) is None:
            raise ImportError(name)
        self._name = name

    def __getattr__(self, attribute):
        return getattr(importlib.import_module(self._name), attribute)
""",
    "chainer/testing/_requirements.py": """\
from importlib import metadata

from packaging.requirements import Requirement


def require(*requirements):
    for wanted in map(Requirement, requirements):
        if not wanted.specifier.contains(metadata.version(wanted.name), prereleases=True):
            raise ImportError(str(wanted))
""",
    # This stands in for ChainerCV's only compiled module, whose C source no longer builds.
    "chainercv/utils/bbox/_nms_gpu_post.py": """\
import numpy as np


def _nms_gpu_post(mask, n_bbox, threads_per_block, col_blocks):
    overlaps = mask.reshape(n_bbox, col_blocks)
    suppressed = np.zeros(col_blocks, np.uint64)
    selection = np.zeros(n_bbox, np.int32)
    n_selected = 0
    for index in range(n_bbox):
        block, bit = divmod(index, threads_per_block)
        if not int(suppressed[block]) >> bit & 1:
            selection[n_selected] = index
            n_selected += 1
            suppressed |= overlaps[index]
    return selection, n_selected
""",
}


def apply_edits(root: Path) -> None:
    for edit in EDITS:
        path = root / edit.file
        text, count = re.subn(edit.pattern, edit.replacement, path.read_text("utf-8"))
        if count != edit.n_matches:
            raise SystemExit(
                f"{edit.file}: {edit.pattern!r} matched {count} times, expected {edit.n_matches}"
            )
        path.write_text(text, "utf-8")
    for name, text in NEW_FILES.items():
        (root / name).write_text(text, "utf-8")
    for path in root.rglob("*.py"):
        source = path.read_text("utf-8")
        if "\\" in source and _warns(source):
            source = _double_stray_backslashes(source)
            if _warns(source):
                raise SystemExit(f"{path} still warns when compiled")
            path.write_text(source, "utf-8")


def _warns(source: str) -> bool:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compile(source, "<upstream>", "exec")
    return bool(caught)


def _double_stray_backslashes(source: str) -> str:
    """Spell out invalid escapes, mostly LaTeX in docstrings. Each string keeps its value."""

    def escape_if_invalid(escape: re.Match[str]) -> str:
        return escape[0] if escape[1] in "\n\\'\"abfnrtv01234567xNuU" else "\\" + escape[0]

    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.STRING and token.string[0] in "'\"" and "\\" in token.string:
            source = source.replace(
                token.string, re.sub(r"(?s)\\(.)", escape_if_invalid, token.string)
            )
    return source
