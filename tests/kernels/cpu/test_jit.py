import ast
import importlib
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numba
import pytest
from numba.core.registry import cpu_target

from chainer_det.kernels import cpu
from chainer_det.kernels.cpu import code_cache
from tests.support import ROOT


def python(code, **options):
    return subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, **options
    )


@pytest.mark.parametrize("home_is_writable", [True, False])
def test_processes_that_start_together_compile_once(home_is_writable):
    shutil.copytree(
        ROOT / "chainer_det", "site/chainer_det", ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file where a folder must go stops even root from writing there.
    Path("home").mkdir() if home_is_writable else Path("home").touch()
    Path("tmp").mkdir()
    places = {"PYTHONPATH": "site", "XDG_CACHE_HOME": "home", "HOME": "home", "TMPDIR": "tmp"}
    env = os.environ | {name: os.path.abspath(place) for name, place in places.items()}
    env.pop("NUMBA_CACHE_DIR", None)
    code = """
import numpy as np
from chainer_det.kernels.cpu import elementwise
assert "site" in elementwise.__file__ and elementwise.relu(np.float32([-1, 2])).tolist() == [0, 2]
print(sum(elementwise._relu.post.stats.cache_misses.values()))
"""
    jobs = [python(code, env=env) for _ in range(3)]
    assert sorted(job.communicate()[0].strip() for job in jobs) == ["0", "0", "1"]
    assert list(Path("home" if home_is_writable else "tmp").rglob("*.nbc"))


@pytest.fixture
def start(monkeypatch):
    """Imports a kernel anew, as another process does. It adds a constant from two imports away."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", os.path.abspath("cache"))
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    monkeypatch.setattr(cpu, "__path__", [*cpu.__path__, os.getcwd()])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    package = "from chainer_det.kernels.cpu"
    Path("middle.py").write_text(f"{package} import (\n    deep,\n)\nTERM = deep.TERM")
    Path("top.py").write_text(
        f"{package}.jit import kernel\n{package}.middle import TERM\n"
        "@kernel\ndef add(x):\n    return x + TERM"
    )

    def start(term=1):
        Path("deep.py").write_text(f"TERM = {term}")
        importlib.invalidate_caches()
        code_cache._stamp.cache_clear()
        add = importlib.import_module("chainer_det.kernels.cpu.top").add
        result = add(10)
        for name in ("top", "middle", "deep"):
            del sys.modules[f"chainer_det.kernels.cpu.{name}"]
            delattr(cpu, name)
        return result, "loaded" if add.stats.cache_hits else "compiled"

    return start


def test_a_kernel_is_compiled_again_when_what_it_imports_has_other_content(start):
    assert [start(1), start(1), start(2)] == [(11, "compiled"), (11, "loaded"), (12, "compiled")]


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "another's"])
def test_a_damaged_kernel_is_replaced(start, damage):
    start(2)
    (other,) = Path("cache").rglob("*.nbc")
    start(1)
    (entry,) = set(Path("cache").rglob("*.nbc")) - {other}
    content = bytearray(entry.read_bytes())
    content[len(content) // 3] ^= 1
    others = {"empty": b"", "cut": entry.read_bytes()[:-9], "another's": other.read_bytes()}
    entry.write_bytes(others.get(damage, content))
    assert [start(), start()] == [(11, "compiled"), (11, "loaded")]


def test_a_full_cache_only_costs_time(start):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        results = [start(), start()]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert results == [(11, "compiled")] * 2
    assert [file.suffix for file in Path("cache/chainer_det/kernels").iterdir()] == [".lock"]


def test_a_kernel_is_compiled_again_for_another_processor(start, monkeypatch):
    assert start() == (11, "compiled")
    codegen = type(cpu_target.target_context.codegen())
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    monkeypatch.setattr(codegen, "magic_tuple", lambda _: (triple, name, f"{features},-avx2"))
    assert start() == (11, "compiled")


def test_compiled_code_uses_nothing_of_ours_whose_change_the_cache_would_miss():
    for file in (ROOT / "chainer_det").rglob("*.py"):
        source = file.read_text()
        if not re.search(r"^@(kernel|inline|intrinsic|Parallel)$", source, re.MULTILINE):
            continue
        # A stamp covers the kernel's own file, and what that imports from `kernels`.
        body = ast.parse(source).body
        unseen = {
            alias.asname or alias.name
            for node in body
            if isinstance(node, ast.ImportFrom)
            and re.match(r"chainer_det(?!\.kernels)", node.module)
            for alias in node.names
        }
        for node in body:
            is_compiled = isinstance(node, ast.FunctionDef) and node.decorator_list
            if is_compiled and "cache" not in ast.unparse(node.decorator_list[0]):
                names = (name for line in node.body for name in ast.walk(line))
                assert not unseen & {getattr(name, "id", None) for name in names}, (file, node.name)
