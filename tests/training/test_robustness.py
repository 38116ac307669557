"""Users' files, odd names, failing writes, lazy shapes and long logs."""

import contextlib
import errno
import json
import os
import resource
import signal
import subprocess
from pathlib import Path

import chainer
import numpy as np
import pytest
from matplotlib.figure import Figure
from tensorboardX import record_writer

from chainer_det.drawing.curves import plot_curves
from chainer_det.errors import RunError, UserError
from chainer_det.runs.snapshot_files import read_latest
from chainer_det.runtime.signals import STOP_SIGNALS, StopRequest
from chainer_det.training.reporting import log_report, reports
from tests import support
from tests.support import (
    arrays,
    assert_same_run,
    build,
    classifier,
    logged,
    needs_mpi,
    train,
    write,
)

PLOT = "extensions.plot={type: PlotReport, y_keys: main/loss, filename: loss.png}"


@pytest.fixture(autouse=True)
def config():
    classifier()


@pytest.mark.parametrize("resume", [None, "latest"])
@pytest.mark.parametrize(
    "name",
    [
        "log",
        "loss.png",
        "model.npz",
        "best.npz",
        "mine.py",
        "run.json",
        "snapshot_iter_3",
        "model_iter_6.npz",
    ],
)
def test_a_users_file_in_out_is_never_replaced(name, resume):
    file = write(f"out/{name}", "precious")
    with pytest.raises(UserError, match=name):
        train("out", PLOT, "extensions.w={type: snapshot_object}", resume=resume)
    assert file.read_text() == "precious" and set(os.listdir("out")) <= {name, ".lock"}


def test_a_users_picture_is_never_replaced():
    support.experiment()
    write("out/pictures/0.png", "precious")
    with pytest.raises(UserError, match=r"pictures/0\.png"):
        build("out=out", "extensions.pictures={type: DetectionPictures}")


def test_files_put_into_a_run_folder_survive_a_resume():
    train("run", "stop=[2,iteration]")
    write("run/loss.png", "precious"), write("run/mine.py", "# edited")
    with pytest.raises(UserError, match=r"loss\.png"):
        train("run", PLOT, resume="latest")
    train("run", resume="latest")
    assert [file.read_text() for file in Path("run").glob("earlier/*/mine.py")] == ["# edited"]


def test_latest_orders_stock_snapshots_by_number():
    for iteration in (900, 1000):
        with open(f"snapshot_iter_{iteration}", "wb") as file:
            np.savez(file, **{"updater/iteration": iteration})
    assert read_latest(Path()).iteration == 1000


def test_plots_show_names_as_they_are(monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (figures.append(f), save(f, *a, **k)))
    names = ["ap/$5_$10", "_hidden", r"a\b{"]
    plot_curves({name: [(0, 1), (1, 2)] for name in names}, "$_$", Path("plot.png"))
    assert [text.get_text() for text in figures[0].axes[0].get_legend().get_texts()] == names


def test_a_long_curve_keeps_its_ends_and_spikes():
    points = np.column_stack([np.arange(50_003), np.random.default_rng(0).random(50_003)])
    points[12_345, 1], points[23_456, 1] = 9, -9
    outline = reports._outline(points.ravel().tolist())
    assert len(outline) < 2000 and {(12_345, 9), (23_456, -9), *map(tuple, points[[0, -1]])} <= set(
        outline
    )


def test_a_long_log_is_compact_rarely_rewritten_and_complete(monkeypatch):
    trainer, writes, write_file = (
        build("out=run", "stop=[30,iteration]", "extensions.snapshot=null"),
        [],
        log_report.atomic_write,
    )
    monkeypatch.setattr(
        log_report, "atomic_write", lambda *a, **k: (writes.append(1), write_file(*a, **k))[1]
    )
    log = log_report.find_log(trainer)
    log._throttle = log_report.Throttle(1e-9)
    entries = [
        {"iteration": 0, "main/loss": x} for x in np.random.default_rng(0).random(5000).tolist()
    ]
    log.start_from(entries)
    trainer.run()
    assert len(writes) == 2 and len(json.loads(Path("run/log").read_text())) == 5030
    assert Path("run/snapshot_iter_30").stat().st_size < Path("run/log").stat().st_size / 2
    assert log_report.find_log(build("out=run", resume="latest")).log[:5000] == entries


def test_tensorboard_on_a_full_disk_is_an_error(monkeypatch):
    monkeypatch.setattr(record_writer, "open_file", lambda path: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(RunError, match="tensorboard: the disk is full") as caught:
        train("run", "extensions.board={type: TensorBoard}")
    assert caught.value.__cause__.errno == errno.ENOSPC


def test_too_few_file_descriptors_for_the_workers():
    trainer, limits = (
        build("out=run", "data.workers=200"),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 9, limits[1]))
    try:
        with pytest.raises(RunError, match=r"cannot start 200 loader workers.*ulimit -n"):
            trainer.run(show_loop_exception_msg=False)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=lambda s: s.name)
def test_a_stop_request_saves_when_nobody_reads_the_output(number):
    settings = [
        "stop=[999999,iteration]",
        "data.workers=1",
        "extensions.snapshot=null",
        "extensions.p={type: PrintReport}",
    ]
    command = support.command("train", "exp.yaml", "out=run", *settings)
    read_end, write_end = os.pipe()
    os.close(read_end)
    write("job.log", "")
    with subprocess.Popen(
        command,
        stdout=write_end,
        stderr=write_end,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as job:
        os.close(write_end)
        try:
            support.wait_until(
                lambda: (
                    job.poll() is not None
                    or (Path("run/log").exists() and len(logged("run", "iteration")) > 1)
                )
            )
            os.killpg(job.pid, number)
            assert job.wait(30) == 128 + number
        finally:
            job.kill()
    assert Path(f"run/snapshot_iter_{logged('run', 'iteration')[-1]}").exists()


def test_nohup_is_respected():
    request, previous = StopRequest(), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGHUP, previous)
        with request.listening():
            signal.raise_signal(signal.SIGHUP)
    assert request.signal == 0


@needs_mpi
def test_two_ranks_with_test_data_and_no_validation():
    settings = ["data.valid=null", "data.test={type: mine.py:Points}", "stop=[2,iteration]"]
    support.run_tool("train", "exp.yaml", "out=run", *settings, ranks=2)
    assert logged("run", "test/main/loss") and arrays("run/model.npz")


AUXILIARY = """\
import chainer, chainer.functions as F, chainer.links as L

class Net(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.main, self.aux = L.Linear(2), L.Linear(2)
            self.norm, self.lazy_norm = L.BatchNormalization(4), L.BatchNormalization(axis=0)

    def forward(self, x):
        h = self.norm(x)
        return (self.aux(self.lazy_norm(h)), self.main(h)) if chainer.config.train else self.main(h)

class Loss(L.Classifier):
    def forward(self, x, t):
        aux, y = self.predictor(x)
        return F.softmax_cross_entropy(y, t) + F.softmax_cross_entropy(aux, t)
"""


def test_lazy_shapes_that_only_training_mode_gives():
    write("aux.py", AUXILIARY)
    settings = ["model={type: aux.py:Net}", "train_chain={type: aux.py:Loss, predictor: $model}"]
    model = build(*settings).updater.get_optimizer("main").target.predictor
    assert model.aux.W.shape == (2, 4) and chainer.config.train
    for norm in (model.norm, model.lazy_norm):
        assert (norm.avg_mean == 0).all() and (norm.avg_var == 1).all()
    train("whole", *settings)
    train("split", *settings, resume="whole/snapshot_iter_3")
    assert_same_run("whole", "split")


def test_the_bar_on_a_terminal_leaves_the_table_whole(monkeypatch, capsys):
    monkeypatch.setattr(reports, "is_terminal", lambda stream: True)
    train(
        "run",
        "extensions.bar={type: ProgressBar}",
        "extensions.p={type: PrintReport, entries: [iteration]}",
    )
    out = capsys.readouterr().out
    assert "1/8" in out
    assert [line.rpartition("\r")[2] for line in out.split("\n")] == ["iteration", *"12345678", ""]


def test_sacred_on_a_full_disk_is_an_error():
    trainer = build("out=run", "extensions.sacred={type: Sacred}")
    run_file = Path("run/sacred/1/run.json")
    trainer.extend(lambda _: (run_file.unlink(), run_file.symlink_to("/dev/full")), "fill")
    with pytest.raises(RunError, match="sacred: the disk is full"):
        trainer.run(show_loop_exception_msg=False)


def test_a_signal_during_validation_saves_after_it(monkeypatch):
    trainer = build(
        "out=run",
        "extensions.snapshot=null",
        "extensions.validation={type: Evaluator, trigger: [3, iteration]}",
    )
    evaluator = trainer.get_extension("validation")
    evaluate, handlers = evaluator.evaluate, {n: signal.getsignal(n) for n in STOP_SIGNALS}
    monkeypatch.setattr(
        evaluator, "evaluate", lambda: (signal.raise_signal(signal.SIGUSR1), evaluate())[1]
    )
    trainer.run()
    assert {n: signal.getsignal(n) for n in STOP_SIGNALS} == handlers
    assert read_latest(Path("run")).iteration == 3 and logged("run", "validation/main/loss")
