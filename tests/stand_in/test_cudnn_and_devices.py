import os
from types import SimpleNamespace

import chainer
import numpy as np
import pytest

from chainer_det.errors import UserError
from chainer_det.kernels.plug import use_kernels
from chainer_det.runtime import device, gpu_settings
from tests.kernels.gpu.test_convolution import results
from tests.stand_in.support import cupy, ledger

pytestmark = pytest.mark.on_gpu


def n_cudnn_convolutions(monkeypatch, **settings):
    """Of a forward and a backward pass, whose results must be the CPU's."""
    monkeypatch.setattr(gpu_settings, "_of_process", gpu_settings.GPUSettings(**settings))
    with use_kernels("fast"), ledger.recording() as entries:
        found = results(chainer.get_device("@cupy:0"))
    for ours, expected in zip(found, results(chainer.get_device("@numpy"))):
        np.testing.assert_allclose(ours, expected, 1e-4, 1e-3)
    return sum("cudnn" in entry[:2] for entry in entries)


def test_each_pass_is_checked_on_one_image_and_then_runs_on_cudnn(library, monkeypatch, caplog):
    assert n_cudnn_convolutions(monkeypatch) == 6
    assert n_cudnn_convolutions(monkeypatch) == 3
    assert not library.searches and not caplog.text


def test_autotune_searches_once_for_each_shape_in_our_workspace(library, monkeypatch, caplog):
    n_cudnn_convolutions(monkeypatch, autotune=True, workspace_mb=2)
    assert n_cudnn_convolutions(monkeypatch, autotune=True, workspace_mb=2) == 3
    assert library.searches == [2 << 20] * 6 and not caplog.text


def test_too_small_a_workspace_is_named_with_what_to_do(library, monkeypatch, caplog):
    assert n_cudnn_convolutions(monkeypatch, deterministic=True, workspace_mb=0) == 0
    assert caplog.text.count("no algorithm fits in gpu.workspace_mb (0); raise it, or turn") == 3


def test_images_are_uploaded_to_whichever_gpu_is_current():
    image = np.arange(6, dtype=np.uint8)
    for number in (0, 1, 0):
        with cupy.cuda.Device(number):
            ((sent, label),) = device.upload_early([(image, "cat")])
            assert (sent.device.id, sent.get().tolist(), label) == (number, image.tolist(), "cat")


def devices_of_two_ranks(monkeypatch, uuids):
    """Each rank is on this node and sees one card, as GPU 0."""
    monkeypatch.setitem(os.environ, "CUPY_ON_CPU_DEVICES", "1")
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "0")
    properties = cupy.cuda.runtime.getDeviceProperties(0)
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", lambda number: properties)

    def select(rank, allgather):
        properties["uuid"] = uuids[rank]
        mpi_comm = SimpleNamespace(allgather=allgather)
        return device.select_device("auto", SimpleNamespace(rank=rank, size=2, mpi_comm=mpi_comm))

    sent = []
    for rank in range(2):  # A first round, only to learn what each rank sends.
        select(rank, lambda own, rank=rank: sent.append(own) or [None] * rank + [own])
    return [select(rank, lambda own: sent).name for rank in range(2)]


def test_ranks_that_each_have_their_own_gpu_0_all_use_it(monkeypatch):
    assert devices_of_two_ranks(monkeypatch, [b"a" * 16, b"b" * 16]) == ["@cupy:0"] * 2


def test_ranks_that_share_one_card_are_refused(monkeypatch):
    with pytest.raises(UserError, match=r"2 rank.* but it has 1"):
        devices_of_two_ranks(monkeypatch, [b"a" * 16 + b"x", b"a" * 16 + b"y"])
