"""All that a recording takes for granted about a model, and a quick check that it still holds."""

import itertools
import operator
from collections.abc import Collection, Iterable

import chainer

_PACKAGES = ("chainer", "chainercv", "chainermn", "chainer_det", "numpy")
_OF_PARAMETER = operator.attrgetter("raw_array", "requires_grad")


def is_built_in(code: object) -> bool:
    """Whether a class, function or object is ours or Chainer's. A user's may do anything."""
    module = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    return str(module).partition(".")[0] in _PACKAGES


class ModelState:
    """The class and every attribute of each link, and each parameter's array and whether it learns.

    They are compared by identity. The values in the arrays may change, since a replay reads them.
    """

    def __init__(self, chain: chainer.Link, links: Iterable[chainer.Link]) -> None:
        """All parameters of `chain` are watched, but only these of its links."""
        self._links = list(links)
        self.params: list[chainer.Parameter] = list({id(p): p for p in chain.params()}.values())
        self._containers: list[Collection[object]] = []
        for link in self._links:
            self._watch(vars(link))
        self._seen = self._read()
        attributes = (value for link in self._links for value in vars(link).values())
        self.arrays = [
            array
            for array in map(chainer.as_array, attributes)
            if isinstance(array, chainer.get_array_types())
        ]
        self.is_built_in = all(map(is_built_in, filter(callable, self._seen))) and not any(
            link._local_link_hooks for link in self._links
        )

    def has_changed(self) -> bool:
        now = self._read()
        return len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen))

    def _watch(self, value: object) -> None:
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            if not isinstance(value, tuple) or any(map(callable, value)):  # Or it cannot change.
                self._containers.append(items)
            for item in items:
                self._watch(item)

    def _read(self) -> list[object]:
        parts = (*self._containers, map(type, self._links), *map(_OF_PARAMETER, self.params))
        return list(itertools.chain.from_iterable(parts))
