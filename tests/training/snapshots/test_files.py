import errno
import json
import os
import shutil
import zipfile
from pathlib import Path

import chainer
import numpy as np
import pytest

from chainer_det.errors import RunError, UserError
from tests.support import arrays, assert_same_run, build, experiment, logged, read_log, train, write


def snapshots(out="run"):
    return sorted(file.name for file in Path(out).glob("snapshot_iter_*"))


def test_the_run_folder():
    model = (
        train("run", "extensions.snapshot.trigger=[5,iteration]")
        .updater.get_optimizer("main")
        .target.model
    )
    names = {file.name for file in Path("run").iterdir()} - {".lock"}
    assert names == {
        "config.yaml",
        "run.json",
        "log",
        "model.npz",
        "best.npz",
        "snapshot_iter_5",
        "snapshot_iter_8",
    }
    last = json.loads(Path("run/log").read_text())[-1]
    assert last.keys() >= {"iteration", "epoch", "lr", "main/loss", "validation/main/map"}
    assert last["time/images_per_sec"] > 0 and 0 < last["time/data_wait"] < 1
    info = json.loads(Path("run/run.json").read_text())
    assert (info["format_version"], info["label_names"][0]) == (1, "circle")
    blank = build().updater.get_optimizer("main").target.model
    chainer.serializers.load_npz("run/model.npz", blank)
    assert (blank.multibox.loc[0].W.array == model.multibox.loc[0].W.array).all()
    assert all(a.dtype.kind in "fiU" for a in arrays("run/snapshot_iter_8").values())


def test_a_run_never_overwrites_another():
    train("run"), train("other")
    for resume in (None, "other/snapshot_iter_2"):
        with pytest.raises(UserError, match="already holds a run"):
            train("run", resume=resume)
    write("mine/config.yaml", "precious")
    with pytest.raises(UserError, match="is not a run's"):
        train("mine")
    assert build().out != build().out


def test_latest_without_out_takes_the_newest_run_or_starts_afresh(cli):
    experiment()
    assert (
        "starting afresh"
        in cli("train", "exp.yaml", "stop=[1,iteration]", "--resume", "latest").out
    )
    cli("train", "exp.yaml", "stop=[2,iteration]")
    assert "at iteration 2." in cli("train", "exp.yaml", "--resume", "latest").out
    assert [logged(out, "iteration")[-1] for out in sorted(Path("runs/exp").iterdir())] == [1, 8]


def test_latest_is_the_last_written_after_a_step_back():
    train("run")
    train("run", "optimizer.lr=0.001", "stop=[4,iteration]", resume="run/snapshot_iter_2")
    assert build("out=run", resume="latest").updater.iteration == 4


def test_keep_deletes_only_this_runs_snapshots():
    train("other"), train("run", "stop=[3,iteration]")
    shutil.copy("other/snapshot_iter_1", "run/snapshot_iter_100")
    shutil.copy("run/snapshot_iter_2", "run/snapshot_iter_2.bak")
    write("run/snapshot_iter_0", "notes")
    train("run", "extensions.snapshot.keep=2", resume="run/snapshot_iter_3")
    assert snapshots() == [f"snapshot_iter_{n}" for n in ("0", "100", "2.bak", "7", "8")]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:30_000] + bytes(3000) + b[33_000:]],
    ids=["cut", "empty", "zeroed"],
)
def test_latest_passes_over_a_damaged_snapshot(caplog, damage):
    train("whole"), train("run", "stop=[5,iteration]")
    file = Path("run/snapshot_iter_5")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match="snapshot_iter_5: damaged"):
        train("run", resume=file)
    train("run", resume="latest")
    assert "Passing over run/snapshot_iter_5" in caplog.text
    assert_same_run("whole", "run")


def test_starting_afresh_keeps_the_earlier_attempt():
    train("run")
    weights = Path("run/model.npz").read_bytes()
    for name in snapshots():
        Path("run", name).unlink()
    train("run", "stop=[1,iteration]", resume="latest")
    assert [file.read_bytes() for file in Path("run/earlier").glob("*/model.npz")] == [weights]


def test_newer_formats_and_other_files_are_refused():
    train("run", "stop=[1,iteration]")
    with pytest.raises(UserError, match=r"use weights=run/model\.npz"):
        train("run", resume="run/model.npz")
    with zipfile.ZipFile("run/snapshot_iter_1", "a") as archive:
        archive.comment = archive.comment.replace(b'"snapshot_format": 2', b'"snapshot_format": 3')
    with pytest.raises(UserError, match=r"format version 3.*upgrade"):
        train("run", resume="latest")


def test_a_full_disk_is_called_that_and_the_last_snapshot_survives():
    train("whole")
    trainer = build("out=run", "extensions.snapshot.keep=1")
    # Every write to /dev/full fails as on a full disk.
    os.symlink("/dev/full", "run/.snapshot_iter_4.partial")
    with pytest.raises(RunError, match="snapshot_iter_4: the disk is full") as caught:
        trainer.run(show_loop_exception_msg=False)
    assert caught.value.__cause__.errno == errno.ENOSPC
    assert snapshots() == ["snapshot_iter_3"] and not list(Path("run").glob(".*.partial"))
    train("run", resume="latest")
    assert_same_run("whole", "run")


def test_snapshots_are_synced_before_they_are_renamed(monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(
        os, "fsync", lambda fd: events.append(Path(os.readlink(f"/proc/self/fd/{fd}")).name)
    )
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    train("run", "stop=[1,iteration]")
    assert events[-3:] == [".snapshot_iter_1.partial", "rename", "run"]


def test_a_non_finite_loss_stops_before_the_update():
    trainer = build("out=run", "extensions.snapshot.trigger=[2,iteration]")
    head = trainer.updater.get_optimizer("main").target.model.multibox
    trainer.extend(lambda _: head.loc[0].b.array.fill(np.nan), "spoil", (3, "iteration"))
    with pytest.raises(
        RunError, match=r"(?s)iteration 4: .*main/loss/loc = nan.*The batch: image \d"
    ) as caught:
        trainer.run(show_loop_exception_msg=False)
    assert "conf" not in str(caught.value) and np.isfinite(head.conf[0].W.array).all()
    assert snapshots() == ["snapshot_iter_2"] and len(read_log("run")) == 1


def test_non_finite_weights_are_never_saved():
    trainer = build("out=run")
    head = trainer.updater.get_optimizer("main").target.model.multibox
    trainer.extend(lambda _: head.loc[0].b.array.fill(np.inf), "spoil", (3, "iteration"))
    with pytest.raises(RunError, match="snapshot_iter_3 was not written"):
        trainer.run(show_loop_exception_msg=False)
    assert snapshots()[-1] == "snapshot_iter_2"
    assert all(np.isfinite(array).all() for array in arrays("run/model.npz").values())
