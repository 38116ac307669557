"""Threads that compute at once, each with its own kernels, precision and thread budget."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import chainer
import chainer.functions as F
import cv2
import numpy as np
import threadpoolctl
from chainer.functions.connection.convolution_2d import Convolution2DFunction

from chainer_det import load_detector
from chainer_det.kernels.cpu.replacements import connection
from chainer_det.kernels.half import half_precision
from chainer_det.kernels.plug import use_kernels
from tests.support import assert_same_run, build, train

# Numba may load SciPy's BLAS later on, with which we never multiply.
BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
RNG = np.random.default_rng(0)
X, W = (RNG.normal(size=shape).astype("f") for shape in ((2, 32, 19, 19), (24, 32, 3, 3)))
IMAGES = list(RNG.uniform(0, 255, (2, 3, 64, 64)).astype("f"))


def convolved():
    return F.convolution_2d(X, W).array.tobytes()


def blas_threads():
    return {library.num_threads for library in BLAS}


def process_settings():
    methods = (Convolution2DFunction._forward_cpu_core, Convolution2DFunction.apply)
    return methods, blas_threads(), cv2.getNumThreads()


def test_other_threads_compute_with_stock_chainer():
    stock = convolved()
    with ThreadPoolExecutor(1) as host, use_kernels("fast"):
        assert convolved() != stock
        with half_precision():
            assert host.submit(convolved).result() == stock


def test_blocks_of_two_threads_may_end_in_the_order_that_they_began():
    def enter(stack, n_threads):
        stack.enter_context(use_kernels("fast", n_threads))
        stack.enter_context(half_precision())
        return convolved()

    before = process_settings()
    # The block that remains sets BLAS's threads for all, which changes the bits on some processors.
    with threadpoolctl.threadpool_limits(2, "blas"):
        stock = convolved()
    with ThreadPoolExecutor(1) as other, contextlib.ExitStack() as first:
        second = contextlib.ExitStack()
        enter(first, 3)
        try:
            in_half = other.submit(enter, second, 2).result()
            first.close()
            assert other.submit(convolved).result() == in_half
            assert convolved() == stock != in_half
            assert blas_threads() == {2}
        finally:
            other.submit(second.close).result()
    assert process_settings() == before


def test_each_thread_multiplies_on_its_own_number_of_blas_threads():
    """Whether the number changes the bits depends on the processor, so look at it directly."""
    seen, start = set(), threading.Barrier(3, timeout=20)

    def watching(multiply):
        def watched(*args, **kwargs):
            result = multiply(*args, **kwargs)
            seen.add((threading.current_thread().name, *blas_threads()))
            return result

        return watched

    def compute(kernels, n_threads):
        threading.current_thread().name = f"{kernels} on {n_threads}"
        with use_kernels(kernels, n_threads):
            start.wait()
            for _ in range(20):
                F.linear(X, X.reshape(2, -1)) if kernels == "fast" else F.convolution_2d(X, W)

    with (
        mock.patch.object(np, "tensordot", watching(np.tensordot)),
        mock.patch.object(connection, "matmul", watching(connection.matmul)),
        ThreadPoolExecutor(3) as pool,
    ):
        list(pool.map(compute, ["stock", "stock", "fast"], [2, 3, 2]))
    assert seen == {("stock on 2", 2), ("stock on 3", 3), ("fast on 2", 1)}


def detector_of(run, n_threads, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", str(n_threads))
        detector = load_detector(Path(run), device="cpu")
    detector.use_preset("evaluate")
    return detector


def predicted(detector):
    return [array.tobytes() for field in detector.predict(IMAGES) for array in field]


def test_two_detectors_predict_while_a_third_trains(monkeypatch):
    for kernels in ("fast", "stock"):
        train(kernels, f"kernels={kernels}", "stop=[1,iteration]")
    detectors = [detector_of("fast", 3, monkeypatch), detector_of("stock", 2, monkeypatch)]
    alone = [predicted(detector) for detector in detectors]
    assert all(alone[0]) and alone[0] != alone[1]
    settings = ("precision=mixed16", "stop=[3,iteration]", "data.workers=1")
    train("alone", *settings)
    before, finished = process_settings(), threading.Event()
    n_rounds = [threading.Semaphore(0), threading.Semaphore(0)]

    def keep_predicting(index):
        results = []
        while not finished.is_set():
            results.append(predicted(detectors[index]))
            n_rounds[index].release()
        return results

    def wait_for_new_predictions(trainer):
        for semaphore in n_rounds:
            while semaphore.acquire(blocking=False):
                pass
            assert semaphore.acquire(timeout=60)

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(keep_predicting, index) for index in range(2)]
        try:
            trainer = build("out=together", *settings)
            trainer.extend(chainer.training.make_extension()(wait_for_new_predictions))
            trainer.run()
        finally:
            finished.set()
    for job, expected in zip(jobs, alone):
        assert len(job.result()) >= 3 and all(found == expected for found in job.result())
    assert_same_run("alone", "together")
    assert process_settings() == before
