"""Spreads a compiled kernel over threads, without Python and without the GIL.

The calling thread posts a job in an array that its workers watch. Each thread takes the pieces of
its own share, whose inputs it probably still caches, and then those left in the others'. So a
worker that is asleep or has lost its core delays nobody. A worker spins for a short while after a
job, and then sleeps on a pipe.
"""

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from chainer_det.kernels.cpu.jit import Intrinsic, Pointer, inline, kernel, pointer
from chainer_det.runtime.threads import available_threads, limited_to
from chainer_det.structures.boxes import Array

T = TypeVar("T")

MAX_THREADS = 256
_PIECES_A_THREAD = 8
_SPINS = 2000  # About a millisecond, which outlasts the Python between two kernels.

# Places in the pool's array. What different threads write lies on different cache lines.
_OPEN, _STOPPED, _TASK, _N_ITEMS, _N_PIECES, _N_THREADS, _N_JOBS = range(7)
_N_INSIDE, _ARGUMENTS, _THREADS = 16, 32, 512
_NEXT, _ASLEEP, _PIPE, _PER_THREAD = 0, 1, 2, 16  # From `_THREADS` on, for each thread.

_WORD = ir.IntType(64)
# A task takes the address of its arguments, a start, a stop and the number of the thread.
_TASK_TYPE = ir.FunctionType(ir.VoidType(), [_WORD] * 4)
_PythonTask = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
_IO = types.intp(types.int32, types.CPointer(types.int64), types.intp)
_read, _write = types.ExternalFunction("read", _IO), types.ExternalFunction("write", _IO)
_yield_core = types.ExternalFunction("sched_yield", types.int32())


class Parallel:
    """Decorates a kernel `body(start, stop, thread, *arguments)`, which must allocate nothing.

    Its result must not depend on how the items are divided. It may call `inline` helpers.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self.post = _poster(body)

    def __call__(self, n_items: int, least: int, *arguments: object, most: int = 0) -> None:
        """Covers `range(n_items)`. `least` items are worth a thread, and a piece has `most`."""
        free = available_threads()
        if _own.last_aside and not _own.last_aside.done():
            free -= free // 2
        n_threads = max(min(free, n_items // least, MAX_THREADS), 1)
        if most:
            n_pieces = -(-n_items // (most * n_threads)) * n_threads
        else:
            n_pieces = n_threads * min(n_items // (least * n_threads), _PIECES_A_THREAD)
        state = _own.pool.with_threads(n_threads)
        _run(state, self.post(state, arguments), n_items, max(n_pieces, 1), n_threads)


def start_aside(work: Callable[[], T]) -> Callable[[], T]:
    """Starts kernels on half the threads, and returns a function that waits for their result.

    The caller's kernels get the other half meanwhile, so neither's Python leaves all cores idle.
    """
    if not (n_threads := available_threads() // 2):
        result = work()
        return lambda: result

    def run() -> T:
        with limited_to(n_threads):
            return work()

    _own.last_aside = future = _own.aside.submit(run)
    return future.result


def parallel_for(n_items: int, work: Callable[[int, int], object], min_items: int = 1) -> None:
    """Calls the Python function `work(start, stop)` on equal parts of `range(n_items)`."""
    n_threads = min(available_threads(), n_items // max(min_items, 1), MAX_THREADS)
    if n_threads <= 1:
        if n_items:
            work(0, n_items)
        return
    errors: list[BaseException] = []
    jobs = [work]  # ctypes keeps a callback in a cycle, which must not hold the work's arrays.

    def task(_: int, start: int, stop: int, thread: int) -> None:
        try:
            with limited_to(None):
                jobs[0](start, stop)
        except BaseException as error:
            errors.append(error)

    callback = _PythonTask(task)
    address = ctypes.cast(callback, ctypes.c_void_p).value or 0
    _run(_own.pool.with_threads(n_threads), address, n_items, n_threads, n_threads)
    jobs.clear()
    if errors:
        raise errors[0]


class _Pool:
    def __init__(self) -> None:
        self._state = np.zeros(_THREADS + MAX_THREADS * _PER_THREAD, np.int64)
        self._workers: list[tuple[threading.Thread, int, int]] = []
        self.close = weakref.finalize(self, _close, self._state, self._workers, os.getpid())

    def with_threads(self, n_threads: int) -> Array:
        """Returns the pool's array, once it has so many threads, the caller included."""
        while len(self._workers) < n_threads - 1:
            number, (source, sink) = len(self._workers) + 1, os.pipe()
            kinds = (numba.typeof(self._state), types.int64, types.int64)
            _serve.compile(kinds)  # type: ignore[attr-defined]
            self._state[_THREADS + number * _PER_THREAD + _PIPE] = sink
            arguments = (self._state, number, source)
            worker = threading.Thread(target=_serve, args=arguments, name="kernel", daemon=True)
            worker.start()
            self._workers.append((worker, source, sink))
        return self._state


def _close(state: Array, workers: list[tuple[threading.Thread, int, int]], owner: int) -> None:
    state[_STOPPED] = 1
    for worker, source, sink in workers:
        if os.getpid() == owner:
            os.write(sink, b"x")
            with contextlib.suppress(RuntimeError):  # The garbage collector may run in it.
                worker.join()
        os.close(source)
        os.close(sink)


class _OwnPool(threading.local):
    """Each thread that computes has its own workers, which end with it."""

    def __init__(self) -> None:
        self.pool, self.aside = _Pool(), ThreadPoolExecutor(1, "kernel")
        self.last_aside: Future | None = None


_own = _OwnPool()
os.register_at_fork(after_in_child=_own.__init__)  # type: ignore[misc]  # It has no workers.


def _poster(body: Callable[..., None]) -> Callable[..., int]:
    """Returns a kernel that copies arguments into a pool's array, and returns `body` as a task."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled = numba.njit(_nrt=False, **options)(body)

    @intrinsic
    def as_task(typing_context: Context, place: types.Type, arguments: types.Type) -> Intrinsic:
        kinds = (types.int64, types.int64, types.int64, *arguments)
        compiled.compile(kinds)
        generate = functools.partial(_emit_task, compiled.overloads[kinds])
        return types.int64(place, arguments), generate

    def post(state: Array, arguments: tuple[object, ...]) -> int:
        return as_task(pointer(state[_ARGUMENTS:]), arguments)

    # The cache and the linker go by these names.
    post.__module__, post.__name__ = body.__module__, body.__name__
    post.__qualname__ = f"post{body.__name__}"
    return kernel(post, counts_references=False)


def _emit_task(
    body: numba.core.compiler.CompileResult,
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    values: list[ir.Value],
) -> ir.Value:
    place, arguments = values
    assert context.get_abi_sizeof(arguments.type) <= 8 * (_THREADS - _ARGUMENTS)
    builder.store(arguments, builder.bitcast(place, arguments.type.as_pointer()))
    task = ir.Function(builder.module, _TASK_TYPE, f"task_{body.fndesc.mangled_name}")
    task.linkage = "internal"
    inner = ir.IRBuilder(task.append_basic_block())
    stored = inner.load(inner.inttoptr(task.args[0], arguments.type.as_pointer()))
    unpacked = [inner.extract_value(stored, index) for index in range(len(signature.args[1]))]
    context.add_linking_libs([body.library])
    context.call_internal_no_propagate(
        inner, body.fndesc, body.signature, [*task.args[1:], *unpacked]
    )
    inner.ret_void()
    return builder.ptrtoint(task, _WORD)


@intrinsic
def _call(typing_context: Context, *kinds: types.Type) -> Intrinsic:
    """`_call(task, pool, start, stop, thread)`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> None:
        task, pool, *rest = (builder.extract_value(values[0], index) for index in range(5))
        arguments = builder.ptrtoint(builder.gep(pool, [_WORD(_ARGUMENTS)]), _WORD)
        builder.call(builder.inttoptr(task, _TASK_TYPE.as_pointer()), [arguments, *rest])

    return types.void(types.StarArgTuple.from_types(kinds)), generate


def _atomic(operation: str) -> Callable[[Pointer, int, int], int]:
    """Returns `f(pool, index, operand)`, which returns the old value. All threads see one order."""

    @intrinsic
    def change(
        typing_context: Context, pool: types.Type, index: types.Type, operand: types.Type
    ) -> Intrinsic:
        def generate(
            context: BaseContext, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]
        ) -> ir.Value:
            address = builder.gep(values[0], [values[1]])
            if operation == "load":
                return builder.load_atomic(address, "seq_cst", 8)
            return builder.atomic_rmw(operation, address, values[2], "seq_cst")

        return types.int64(pool, types.int64, types.int64), generate

    return change


_load, _add, _swap = map(_atomic, ("load", "add", "xchg"))


@inline
def _take_pieces(pool: Array, thread: int) -> None:
    n_items, n_pieces, n_threads = pool[_N_ITEMS], pool[_N_PIECES], pool[_N_THREADS]
    for turn in range(n_threads):
        owner = (thread + turn) % n_threads
        counter, end = _THREADS + owner * _PER_THREAD + _NEXT, n_pieces * (owner + 1) // n_threads
        while _load(pool, counter, 0) < end:
            piece = _add(pool, counter, 1)
            start, stop = n_items * piece // n_pieces, n_items * (piece + 1) // n_pieces
            if piece < end and start < stop:
                _call(pool[_TASK], pool, start, stop, thread)


@kernel
def _run(state: Array, task: int, n_items: int, n_pieces: int, n_threads: int) -> None:
    pool = pointer(state)
    if n_threads == 1:  # This may be inside a job of the same pool, so it posts none.
        for piece in range(n_pieces if n_items else 0):
            _call(task, pool, n_items * piece // n_pieces, n_items * (piece + 1) // n_pieces, 0)
        return
    pool[_TASK], pool[_N_ITEMS], pool[_N_PIECES] = task, n_items, n_pieces
    pool[_N_THREADS] = n_threads
    for thread in range(n_threads):
        pool[_THREADS + thread * _PER_THREAD + _NEXT] = n_pieces * thread // n_threads
    pool[_N_JOBS] += 1
    # Workers that the job does not need learn that from this word, and leave all else alone.
    _swap(pool, _OPEN, pool[_N_JOBS] * (MAX_THREADS + 1) + n_threads)
    for thread in range(1, n_threads):
        own = _THREADS + thread * _PER_THREAD
        if _load(pool, own + _ASLEEP, 0) and _swap(pool, own + _ASLEEP, 0):
            _write(pool[own + _PIPE], pool, 1)
    _take_pieces(pool, 0)
    _swap(pool, _OPEN, 0)
    while _load(pool, _N_INSIDE, 0):
        _yield_core()


@kernel
def _serve(state: Array, thread: int, pipe: int) -> None:
    pool, own, done, n_idle = pointer(state), _THREADS + thread * _PER_THREAD, 0, 0
    unused = pointer(state[own + _PIPE + 1 :])
    while not _load(pool, _STOPPED, 0):
        job = _load(pool, _OPEN, 0)
        if job != done and thread < job % (MAX_THREADS + 1):
            _add(pool, _N_INSIDE, 1)
            if _load(pool, _OPEN, 0) == job:  # Now the caller waits for us before it goes on.
                _take_pieces(pool, thread)
            _add(pool, _N_INSIDE, -1)
            done, n_idle = job, 0
        elif n_idle < _SPINS:
            n_idle += 1
            _yield_core()
        else:
            _swap(pool, own + _ASLEEP, 1)
            _read(pipe, unused, 1)
            n_idle = 0
