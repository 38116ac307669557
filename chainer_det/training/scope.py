"""Applies process-wide settings, such as kernels and signal handlers, while a trainer runs."""

import contextlib
from collections.abc import Callable

import chainer
from chainer.training import Trainer

from chainer_det.runtime.allocator import keep_freed_memory


class Scope(chainer.training.Extension):
    """Enters `contexts` when training starts, and leaves them when it ends.

    In each iteration, between the evaluators and the writers, it lets the stop trigger decide.
    """

    priority = chainer.training.PRIORITY_WRITER - 50

    def __init__(self, *contexts: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._contexts = contexts
        self._stack = contextlib.ExitStack()

    def initialize(self, trainer: Trainer) -> None:
        keep_freed_memory()
        for context in self._contexts:
            self._stack.enter_context(context())

    def __call__(self, trainer: Trainer) -> None:
        trainer.stop_trigger.decide(trainer)

    def finalize(self) -> None:
        self._stack.close()
