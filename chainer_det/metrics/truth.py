"""What the metrics need to know about an image's annotations."""

from typing import Protocol

from chainer_det.structures.boxes import Array


class Truth(Protocol):
    @property
    def id(self) -> int | str: ...
    @property
    def bbox(self) -> Array: ...
    @property
    def label(self) -> Array: ...
    @property
    def difficult(self) -> Array: ...
    @property
    def crowd(self) -> Array: ...
    @property
    def area(self) -> Array: ...
