import os
import subprocess
import sys

import pytest

from tests.support import classifier, command, experiment, needs_mpi, run_tool, write

IN_A_STEP = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
COUNTING = """\
import os
def count(comm):
    stock = comm._multi_node_mean
    def mean(sent, received):
        if comm.rank == 0:
            print("sent", received.size, "fork-safe", os.environ["FI_EFA_FORK_SAFE"])
        stock(sent, received)
    comm._multi_node_mean = mean
    return lambda trainer: None

def model():
    import chainer
    return chainer.Sequential(*(chainer.links.Linear(n) for n in (7, 5, 3)))
"""


@pytest.mark.parametrize("name", ["info", "list"])
def test_commands_without_ranks_work_inside_a_slurm_step(name):
    subprocess.run(command(name), env=os.environ | IN_A_STEP, check=True, capture_output=True)


@needs_mpi
@pytest.mark.parametrize("more", [{}, {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.1.0"}])
def test_tasks_that_slurm_did_not_connect_are_told_how_to_launch(more):
    output = run_tool("train", experiment(), status=2, env=os.environ | IN_A_STEP | more)
    assert "srun --mpi=pmi2" in output and "Traceback" not in output


@needs_mpi
def test_gradients_go_in_one_buffer_without_the_frozen_ones():
    write("own.py", COUNTING)
    settings = ["model={type: own.py:model}", "parameters.f={match: '/0', freeze: true}"]
    settings += ["extensions.count={type: own.py:count, comm: $comm, ranks: all}"]
    output = run_tool("train", classifier(), *settings, "stop=[1,iteration]", ranks=2)
    assert [line for line in output.splitlines() if "sent" in line] == ["sent 58 fork-safe 1"]


def test_a_system_without_fork_gets_one_line():
    code = """
import os, platform, signal, sys
del os.fork, os.register_at_fork, signal.SIGUSR1, signal.SIGHUP
sys.modules["fcntl"] = sys.modules["resource"] = None
platform.system = lambda: "Windows"
from chainer_det.commands import main
sys.exit(main(["train", "quickstart"]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 2
    assert (
        done.stderr
        == "error: chainer_det needs Linux, and this is Windows. On Windows, use WSL 2.\n"
    )


def test_chainer_imports_scipy_and_pytest_only_when_they_are_used():
    pytest.importorskip("scipy")
    code = """
import sys, chainer, chainercv, numpy
print([name for name in ("scipy.special", "scipy.io", "pytest", "matplotlib") if name in sys.modules])
print(chainer.functions.ndtri(numpy.float32([0.5])).array, chainer.testing.product({"a": [1]}))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n[0.] [{'a': 1}]\n"
    )


def test_predicting_images_does_not_import_pyav():
    code = "import sys, chainer_det.inference.prediction, chainer_det.inference.sinks.pictures"
    code += "; print('av' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
