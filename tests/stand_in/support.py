"""`make test-cuda` puts the stand-in for CuPy on the path. Without it, importing this skips."""

import pytest

REASON = "needs ../shared/tools/cupy_on_cpu on the path: see `make test-cuda`"
pytest.importorskip("cudnn_on_cpu", reason=REASON)
cupy = pytest.importorskip("cupy")
ledger = cupy.ledger
