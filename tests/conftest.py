import logging
import os

import pytest
from hypothesis import HealthCheck, settings

# The tests run side by side. Those about threads set their own number.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if a test is skipped")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("no_skips") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nFAILED: tests were skipped, which --no-skips forbids", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    logger = logging.getLogger("chainer_det")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.on_gpu)])
def device(request):
    import chainer

    from chainer_det.runtime.device import count_gpus

    n_gpus, reason = count_gpus()
    if request.param == "gpu" and not n_gpus:
        pytest.skip(reason)
    return chainer.get_device("@numpy" if request.param == "cpu" else "@cupy:0")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Returns what it printed."""
    from chainer_det.commands import main
    from tests.support import Printed

    def run(*args, status=0):
        capsys.readouterr()
        found = main([str(arg) for arg in args])
        printed = Printed(*capsys.readouterr())
        assert found == status, printed.all
        return printed

    return run
