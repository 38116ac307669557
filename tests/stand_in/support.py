"""`make test-stand-in` puts the stand-in for CuPy on the path. Without it, importing this skips."""

import pytest

REASON = "needs the stand-in for CuPy: run `make test-stand-in`"
pytest.importorskip("cudnn_on_cpu", reason=REASON)
cupy = pytest.importorskip("cupy")
ledger = cupy.ledger
