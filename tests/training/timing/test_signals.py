"""Real processes and real signals."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import support
from tests.support import ROOT, command, job_output, needs_mpi, started, wait_until

ENDLESS = [
    "stop=[100000,iteration]",
    "data.workers=2",
    "extensions.snapshot.trigger=[9999,iteration]",
]


def endless_job(ranks=1):
    return started(command("train", support.experiment(), "out=run", *ENDLESS, ranks=ranks))


def once_training(job):
    wait_until(lambda: Path("run/log").exists() or job.poll() is not None)
    assert job.poll() is None, job_output()
    return support.descendants(job.pid)


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=lambda s: s.name
)
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_mpi)])
def test_a_signal_saves_and_the_printed_command_goes_on(number, ranks):
    with endless_job(ranks) as job:
        children = once_training(job)
        # As a terminal or a scheduler sends it: to the whole process group.
        os.killpg(job.pid, number)
        assert job.wait(60) == 128 + number, job_output()
    wait_until(lambda: not any(map(support.is_alive, children)), 10)
    assert len(children) >= 2 * ranks and "Traceback" not in job_output()
    iteration = int(re.search(rf"{number.name} and saved at iteration (\d+)", job_output())[1])
    assert Path(f"run/snapshot_iter_{iteration}").exists()
    (advice,) = re.findall(r"chainer-det (train .*)", job_output())
    if number == signal.SIGTERM:
        stop = f"stop=[{iteration + 3},iteration]"
        support.run_tool(*shlex.split(advice), stop, ranks=ranks)
        support.run_tool("train", "exp.yaml", "out=whole", stop, ranks=ranks)
        support.assert_same_run("whole", "run")


def test_late_copies_of_a_signal_do_not_cut_the_exit_short():
    with endless_job() as job:
        once_training(job)
        while job.poll() is None and "saved at" not in job_output():
            job.send_signal(signal.SIGTERM)
            time.sleep(0.0001)
    assert "Stopped by SIGTERM and saved at" in job_output()


def test_a_second_process_is_refused_and_a_kill_leaves_no_worker_or_lock(cli):
    with endless_job() as job:
        workers = once_training(job)
        refusal = cli("train", "exp.yaml", "out=run", "--resume", "latest", status=2)
        job.kill()
        job.wait()
    assert "in use by another training" in refusal.err
    wait_until(lambda: not any(map(support.is_alive, workers)), 10)
    cli("train", "exp.yaml", "out=run", "--resume", "latest")


def test_a_dead_worker_ends_the_run():
    with endless_job() as job:
        os.kill(once_training(job)[0], signal.SIGKILL)
        assert job.wait(30) == 1
    assert "a loader worker" in job_output() and "Traceback" not in job_output()


@needs_mpi
def test_kills_at_random_moments():
    script = [sys.executable, ROOT / "benchmarks/kill_and_resume.py"]
    done = subprocess.run(
        [*script, "--kills", "4", "--kills-on-two-ranks", "2"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("bit-identical") == 2
