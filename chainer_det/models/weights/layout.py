"""Describes a model's arrays, so that another model's weights can be loaded into it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from chainer_det.structures.boxes import Array

# Train chains, ours and ChainerCV's, hold their model under these names.
CHAIN_PREFIXES = ("", "model/", "predictor/", "faster_rcnn/")


@dataclass(frozen=True)
class ClassRows:
    """Names the arrays whose first axis has an equal part for each class."""

    pattern: str  # A regular expression for their names.
    n_leading: int = 1  # Parts before the first class's, such as the background's.
    per_anchor: bool = False  # Whether the axis repeats all parts, one row each, for each anchor.

    def merge(
        self, ours: Array, theirs: Array, n_ours: int, n_theirs: int, labels: Mapping[int, int]
    ) -> Array | None:
        """Return `ours` with the leading parts and the classes in `labels` taken from `theirs`.

        `labels` maps our label to theirs. The result is None if the shapes differ in another way.
        """
        leading = list(range(self.n_leading))
        n_ours, n_theirs = n_ours + self.n_leading, n_theirs + self.n_leading
        if ours.shape[1:] != theirs.shape[1:] or len(ours) * n_theirs != len(theirs) * n_ours:
            return None
        if len(ours) % n_ours:
            return None
        n_anchors = len(ours) // n_ours if self.per_anchor else 1
        target = leading + [label + self.n_leading for label in labels]
        source = leading + [label + self.n_leading for label in labels.values()]
        merged = ours.reshape(n_anchors, n_ours, -1).copy()
        merged[:, target] = theirs.reshape(n_anchors, n_theirs, -1)[:, source]
        return merged.reshape(ours.shape)


@dataclass(frozen=True)
class WeightLayout:
    backbone: tuple[str, ...] = ()  # The names of the backbone's arrays start with these.
    class_rows: tuple[ClassRows, ...] = ()

    def class_rows_of(self, name: str) -> ClassRows | None:
        return next((rows for rows in self.class_rows if re.fullmatch(rows.pattern, name)), None)
