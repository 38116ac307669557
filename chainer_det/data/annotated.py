"""Checks a reader's annotations and serves them as a dataset. Every format subclasses this."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypedDict, Unpack, get_args, get_origin

import numpy as np

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotations import Annotations
from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.fields import FieldList, FieldName, corners_around
from chainer_det.data.fingerprints import of_files
from chainer_det.data.formats.parsing.finding_files import read_lines
from chainer_det.data.images import Alpha, Exif, ImageRule, checksum, read_pixels
from chainer_det.data.masks.label_images import MaskClasses, MasksFromImages
from chainer_det.data.masks.reading import Masks, MasksFromOutlines, check_outlines
from chainer_det.data.names import ClassKey, merge_spellings, name_key
from chainer_det.data.pixel_range import PixelRange, choose_range
from chainer_det.data.scan_cache import remembered
from chainer_det.data.validation.cleaning import Inverted, Repeated, clean, with_fields_in_pixels
from chainer_det.data.validation.image_checks import (
    Levels,
    Scan,
    check_images,
    needs_turned_sizes,
    require_visible,
)
from chainer_det.data.validation.problems import Problem, Problems, setting
from chainer_det.data.views import relabelled
from chainer_det.errors import UserError
from chainer_det.runtime.progress import progress
from chainer_det.structures.instances import Column, Instances
from chainer_det.structures.samples import Record


class Options(TypedDict, total=False):
    """The keyword arguments that every format's reader takes."""

    skip_bad_images: bool
    exif: Exif
    inverted_boxes: Inverted
    use_difficult: bool
    repeated_boxes: Repeated
    pixel_range: PixelRange
    alpha: Alpha
    always_turn_tiff: bool
    skip_formats: Sequence[str]  # Images in these formats, such as GIF, count as unreadable.
    masks: bool | InputPath
    mask_classes: MaskClasses | None
    class_list: InputPath | None  # A file with a name on each line. These classes come first.
    fields: Sequence[FieldName]  # What records and samples keep besides the boxes.


def fields_to_read(options: Options) -> set[str]:
    """Returns the fields that these options need. Masks and turned boxes come from outlines."""
    fields: set[str] = set(options.get("fields", ()))
    return fields | {"outlines"} if options.get("masks") is True or "corners" in fields else fields


class AnnotatedImages(DetectionDataset):
    """Cleans a reader's annotations once, and decodes each image when it is asked for."""

    def __init__(self, annotations: Annotations, **options: Unpack[Options]) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{type(self).__name__} takes no argument {unknown.pop()}")
        for key, value in options.items():  # A config is checked in the same way.
            kind = Options.__annotations__[key]
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise UserError(f"{key} must be one of {', '.join(get_args(kind))}, not {value!r}")
        if unknown := set[str](options.get("fields", ())) - set(get_args(FieldName)):
            raise UserError(
                f"fields must be among {', '.join(get_args(FieldName))}, not {unknown.pop()!r}"
            )
        self.image_rule = ImageRule(
            options.get("exif", "apply"),
            options.get("pixel_range", "auto"),
            options.get("alpha", "show_if_flat"),
            options.get("always_turn_tiff", False),
        )
        self._use_difficult = options.get("use_difficult", False)
        skip_bad, formats = options.get("skip_bad_images", False), options.get("skip_formats", ())
        if not len(annotations.files):
            raise UserError("the dataset has no images")
        self._scan: Scan | None = None
        # Opening every image can wait for `verify`, unless sizes or the length depend on it.
        lacks_sizes = not annotations.sizes.all()
        if skip_bad or formats or lacks_sizes or needs_turned_sizes(annotations, self.image_rule):
            annotations, self._scan = check_images(annotations, self.image_rule, skip_bad, formats)
        source, classes = options.get("masks", False), options.get("mask_classes")
        annotations = with_fields_in_pixels(annotations)
        self._masks: Masks | None = None
        if source is True:
            if "outlines" not in annotations.fields:
                advice = setting("masks", "FOLDER")
                raise UserError(f"this format needs its folder of label images: {advice}")
            if classes is not None:
                raise UserError("mask_classes is for a folder of label images, not for outlines")
            self._masks = MasksFromOutlines(annotations)
        annotations = _with_requested_fields(annotations, options.get("fields", ()))
        self.fields = {name: column[:0] for name, column in annotations.fields.items()}
        self.available_fields = frozenset(annotations.available_fields)
        self._annotations = annotations = clean(
            annotations,
            options.get("inverted_boxes", "error"),
            options.get("repeated_boxes", "drop"),
        )
        self._first_box = np.searchsorted(annotations.image, np.arange(len(annotations.files) + 1))
        if not isinstance(source, bool) and source:
            self._masks = MasksFromImages(annotations, source, classes)
        self.has_masks = self._masks is not None
        class_list = options.get("class_list")
        self._listed = [name for _, name in read_lines(Path(class_list))] if class_list else []
        self.merge_classes(name_key)

    def __len__(self) -> int:
        return len(self._annotations.files)

    def merge_classes(self, key: ClassKey) -> None:
        """Makes one class of the names that have the same key.

        The class keeps its first spelling, and the id that most of its boxes had.
        """
        annotations, self._merged = self._annotations, Problems()
        names, mapping = merge_spellings(self._listed + annotations.label_names, self._merged, key)
        mapping = mapping[len(self._listed) :]
        counts = np.bincount(annotations.label, minlength=len(mapping))
        commonest = {mapping[old]: old for old in np.argsort(-counts, kind="stable")[::-1]}
        ids = annotations.category_ids
        self._new_labels = np.array(mapping, np.int32)
        self._label = self._new_labels[annotations.label]
        self.label_names = tuple(names)
        self.category_ids = {names[i]: ids[commonest[i]] for i in sorted(commonest)} if ids else {}

    def record(self, i: int) -> Record:
        table, i = self._annotations, range(len(self))[i]
        rows = self._boxes(i)
        columns = (table.bbox, self._label, table.difficult, table.crowd, table.area)
        bbox, label, difficult, crowd, area = (column[rows].copy() for column in columns)
        fields = self._fields_of(np.arange(rows.start, rows.stop)) if table.fields else {}
        return Record(
            table.file(i), table.ids[i], table.size(i), bbox, label, difficult, crowd, area, fields
        )

    def pixels(self, i: int) -> np.ndarray:
        if self.image_rule.pixel_range == "auto":
            self.use_pixel_range(choose_range(self.deep_extremes()))
        elif self.image_rule.pixel_range != "high_byte":
            self.levels()  # This checks the files. `data.as_is` sets `high_byte` to avoid that.
        file = self._annotations.file(i)
        if self._scan and checksum(file) != self._scan.checksums[i]:
            raise UserError(
                f"{file} has changed since the data was checked, so its labels may no longer fit. "
                "Start again, or resume the run, to read the data as it is now."
            )
        return read_pixels(file, self.image_rule)

    def usable_instances(self, i: int) -> Instances:
        table, boxes = self._annotations, self._boxes(i)
        is_left_out = table.crowd[boxes] | (table.difficult[boxes] & (not self._use_difficult))
        rows = boxes.start + np.flatnonzero(~is_left_out)
        instances = Instances(table.bbox[rows], self._label[rows], **self._fields_of(rows))
        # A record has its fields as annotated, even where they reach beyond the image.
        return instances.clipped(table.size(i)) if table.fields else instances

    def mask(self, i: int) -> np.ndarray | None:
        if self._masks is None:
            return None
        return relabelled(self._masks.read(range(len(self))[i]), self._new_labels)

    def fingerprints(self) -> np.ndarray:
        files = self._annotations.files.tolist()

        def scan() -> dict[str, np.ndarray]:
            return {"prints": of_files(list(map(os.fsdecode, files)))}

        name = ("fingerprints", self._annotations.sources[0], files[0])
        checksums = self._scan.checksums if self._scan else None
        return remembered(name, files, None, scan, checksums)["prints"]

    def verify(self) -> list[Problem]:
        self.levels()
        if self._masks:
            self._masks.check()
        return [*self._annotations.problems, *self._merged]

    def levels(self) -> list[Levels]:
        """Returns the pixel values found in the images that the file check decodes."""
        if self._scan is None:
            self._scan = check_images(self._annotations, self.image_rule, skip_bad=False)[1]
        return self._scan.levels

    def deep_extremes(self) -> list[tuple[float, float]]:
        """Returns the lowest and highest value of each image that has more than 8 bits."""
        return [(image.low, image.high) for image in self.levels() if image.is_deep]

    def use_pixel_range(self, pixel_range: PixelRange) -> None:
        """Replaces the range `auto` by the one that was chosen for all datasets."""
        require_visible(self.levels(), pixel_range)
        self.image_rule = replace(self.image_rule, pixel_range=pixel_range)

    def _boxes(self, i: int) -> slice:
        i = range(len(self))[i]
        return slice(self._first_box[i], self._first_box[i + 1])

    def _fields_of(self, rows: np.ndarray) -> dict[str, Column]:
        return {name: column[rows] for name, column in self._annotations.fields.items()}


def _with_requested_fields(annotations: Annotations, requested: Sequence[str]) -> Annotations:
    """Adds blank fields where the format lacks them, and drops the unrequested outlines."""
    fields, n_boxes = dict(annotations.fields), len(annotations.bbox)
    if "outlines" in fields and {"outlines", "corners"}.intersection(requested):
        check_outlines(annotations, progress(range(n_boxes), "Checking outlines"))
        if "corners" in fields:
            fields["corners"] = corners_around(fields["outlines"], fields["corners"])
    if "outlines" not in requested:
        fields.pop("outlines", None)
    fields |= FieldList(set(requested) - fields.keys()).finish(n_boxes)
    return replace(annotations, fields=fields)
