"""What the metrics take: for each image, its truth and its detections."""

from typing import Protocol

import numpy as np

Detections = tuple[np.ndarray, np.ndarray, np.ndarray]  # bbox, label, score.


class Truth(Protocol):
    @property
    def id(self) -> int | str: ...
    @property
    def bbox(self) -> np.ndarray: ...
    @property
    def label(self) -> np.ndarray: ...
    @property
    def difficult(self) -> np.ndarray: ...
    @property
    def crowd(self) -> np.ndarray: ...
    @property
    def area(self) -> np.ndarray: ...
