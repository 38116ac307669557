"""Loads the arrays that fit a model, by name and exact shape, and says which did not."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import chainer
import numpy as np

from chainer_det.data.names import name_key
from chainer_det.errors import UserError, listing
from chainer_det.models.weights.layout import CHAIN_PREFIXES, WeightLayout
from chainer_det.models.weights.npz import Arrays, arrays_of
from chainer_det.structures.boxes import Array

# A file may hold the model alone, in a train chain, or in a trainer's snapshot.
_WRAPPERS = [trainer + chain for trainer in ("", "updater/model:main/") for chain in CHAIN_PREFIXES]
# A classifier's arrays may belong under any of these names in a detector.
_TRUNKS = ("", "extractor/", "extractor/base/")


@dataclass
class Fit:
    loaded: list[str] = field(default_factory=list)
    by_class: list[str] = field(default_factory=list)  # Only common classes' rows were loaded.
    common_classes: list[str] = field(default_factory=list)
    misshapen: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def describe(self) -> str:
        lines = [f"{len(self.loaded) + len(self.by_class)} arrays loaded"]
        if self.by_class:
            names = listing(self.common_classes, 20) or "no class"
            lines.append(f"head rows kept for {names}")
        shapes = [f"{name} ({shapes})" for name, shapes in self.misshapen.items()]
        for title, names_of in (
            ("skipped, another shape", shapes),
            ("skipped, not in the model", self.unused),
            ("not in the file, left as initialised", self.missing),
        ):
            if names_of:
                lines.append(f"{title}: {listing(names_of, 40)}")
        return "\n  ".join(lines)


def load_what_fits(
    model: chainer.Link,
    arrays: Mapping[str, Array],
    layout: WeightLayout,
    their_names: Sequence[str] | None = None,
    our_names: Sequence[str] | None = None,
) -> Fit:
    """Load the arrays that fit. Given both lists of classes, match the heads' rows by name."""
    ours, fit = arrays_of(model), Fit()
    theirs = _in_our_terms(arrays, ours)
    their_names, our_names = list(their_names or ()), list(our_names or ())
    other_classes = bool(their_names and our_names) and their_names != our_names
    labels = _labels_in_common(their_names, our_names) if other_classes else {}
    fit.unused = [name for name in theirs if name not in ours]
    fit.common_classes = [our_names[label] for label in labels]
    chosen: Arrays = {}
    for name, current in ours.items():
        array, rows = theirs.get(name), layout.class_rows_of(name) if other_classes else None
        if array is None:
            fit.missing.append(name)
            continue
        if rows:
            merged = rows.merge(current, array, len(our_names), len(their_names), labels)
            if merged is not None:
                chosen[name] = merged
                fit.by_class.append(name)
                continue
        elif array.shape == current.shape and array.dtype.kind in "fiub":
            chosen[name] = array
            fit.loaded.append(name)
            continue
        fit.misshapen[name] = f"{array.shape} for {current.shape}"
    if broken := [name for name, array in chosen.items() if not np.isfinite(array).all()]:
        raise UserError(f"it holds non-finite values, in {listing(broken)}")
    _require_filters(ours, chosen, layout, fit)
    # A head for another number of classes has another shape, and has been skipped.
    head_may_be_loaded = len(their_names) == len(our_names) or not fit.misshapen
    if head_may_be_loaded and not any(map(layout.class_rows_of, ours)):
        _require_same_positions(their_names, our_names, labels)
    assign(model, chosen)
    return fit


def load_whole(model: chainer.Link, arrays: Mapping[str, Array]) -> None:
    fit = load_what_fits(model, arrays, WeightLayout())
    if fit.missing or fit.misshapen:
        raise UserError(f"it does not fit the model.\n  {fit.describe()}")


def shape_lazy_arrays(model: chainer.Link, arrays: Mapping[str, Array]) -> None:
    """Give the file's shapes to the parameters and statistics that have none yet."""
    serializer = chainer.serializers.DictionarySerializer()
    model.serialize(serializer)
    lazy = serializer.target.keys() - arrays_of(model).keys()
    theirs = _in_our_terms(arrays, serializer.target)
    assign(model, {name: theirs[name] for name in lazy & theirs.keys()})


def assign(model: chainer.Link, arrays: Mapping[str, Array]) -> None:
    """Overwrite the named arrays, whose shapes the caller has checked."""
    chainer.serializers.NpzDeserializer(arrays, strict=False).load(model)


def _in_our_terms(arrays: Mapping[str, Array], ours: Arrays) -> Arrays:
    def translate(wrapper: str, trunk: str) -> Arrays:
        inside = {k.removeprefix(wrapper): a for k, a in arrays.items() if k.startswith(wrapper)}
        # Faster R-CNN's head takes over VGG16's hidden layers.
        return {(f"head/{k}" if f"head/{k}" in ours else trunk + k): a for k, a in inside.items()}

    candidates = itertools.starmap(translate, itertools.product(_WRAPPERS, _TRUNKS))
    return max(candidates, key=lambda candidate: len(candidate.keys() & ours.keys()))


def _labels_in_common(theirs: Sequence[str], ours: Sequence[str]) -> dict[int, int]:
    """Map our labels to theirs. An exact spelling wins over a similar one."""
    exact = {name: label for label, name in enumerate(theirs)}
    # A class that has its exact match is not also another spelling's.
    loose = {name_key(name): label for name, label in exact.items() if name not in ours}
    found = {label: exact.get(name, loose.get(name_key(name))) for label, name in enumerate(ours)}
    return {label: their_label for label, their_label in found.items() if their_label is not None}


def _require_filters(ours: Arrays, chosen: Collection[str], layout: WeightLayout, fit: Fit) -> None:
    """Refuse a file in which no filter fits.

    A bias of another network may fit by chance, and the run would then start from scratch.
    """
    filters = [name for name, array in ours.items() if array.ndim > 1]
    backbone = [name for name in filters if name.startswith(layout.backbone)]
    if backbone and not any(name in chosen for name in backbone):
        raise UserError(f"no array of the backbone fits.\n  {fit.describe()}")
    if not any(name in chosen for name in filters or [n for n in ours if ours[n].ndim]):
        raise UserError(f"nothing in it fits the model's filters.\n  {fit.describe()}")


def _require_same_positions(
    theirs: Sequence[str], ours: Sequence[str], labels: Mapping[int, int]
) -> None:
    """Refuse classes that have moved, if the model does not say which rows belong to a class."""
    if moved := [ours[label] for label, their_label in labels.items() if label != their_label]:
        raise UserError(
            f"its classes are {listing(theirs, 20)}, and the data's are {listing(ours, 20)}. "
            f"This model's rows cannot be reordered, so {listing(moved)} would get the weights of "
            "another class. Put the classes in the same order with data.classes."
        )
