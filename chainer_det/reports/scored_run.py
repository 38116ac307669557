"""Holds the result of scoring a run, and puts it into words for the terminal and the report."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from chainer_det.data.dataset import DetectionDataset
from chainer_det.errors import listing
from chainer_det.inference.sinks.detections_file import result_rows
from chainer_det.structures.samples import Prediction
from chainer_det.tasks.base import Results, Scores, Table, Task
from chainer_det.tasks.boxes import BoxResults


@dataclass
class ScoredRun:
    """A model without `predict` has no tasks and no dataset here, and only `chain_values`."""

    scores: Scores  # All scores, `chain_values` included.
    dataset: DetectionDataset | None = None
    tasks: tuple[Task, ...] = ()
    # Only tasks with labels have results.
    results: Mapping[Task, Results] = field(default_factory=dict)
    examples: Mapping[int, Prediction] = field(default_factory=dict)  # By the image's position.
    chain_values: Scores = field(default_factory=dict)
    category_ids: Mapping[str, int | str] = field(default_factory=dict)
    facts: Scores = field(default_factory=dict)  # Which weights these are, and what was not scored.

    @property
    def boxes(self) -> BoxResults | None:
        return next((own for own in self.results.values() if isinstance(own, BoxResults)), None)

    def tables(self) -> dict[Task | None, Table]:
        """Returns each task's scores by class, and under None the train chain's values."""
        tables: dict[Task | None, Table] = {task: task.table(self.scores) for task in self.results}
        if self.chain_values:
            tables[None] = [["score", "value"], *map(list, self.chain_values.items())]
        return tables

    def detection_rows(self) -> Iterator[Mapping[str, object]]:
        """Yields the rows of `detections.json`."""
        if boxes := self.boxes:
            names = boxes.dataset.label_names
            for truth, objects in zip(boxes.truths, boxes.detections):
                yield from result_rows(
                    truth.id,
                    truth.file,
                    self.tasks,
                    Prediction(objects),
                    names,
                    self.category_ids,
                    truth.size,
                )

    def describe_facts(self) -> list[str]:
        """Returns sentences on which weights were scored, and on what the scores leave out."""
        facts, sentences = self.facts, []
        if facts.get("weights"):
            at = "" if facts["iteration"] is None else f", from iteration {facts['iteration']}"
            state = " The run is unfinished." if facts["finished"] is False else ""
            sentences.append(f"Scores of {facts['weights']}{at}.{state}")
        if count := facts.get("seen_images_left_out"):
            sentences.append(f"Left out {count} image(s) that these weights have trained on.")
        if absent := facts.get("classes_without_boxes"):
            lacking = "boxes" if self.boxes else "labels"
            sentences.append(
                f"Not scored, for lack of {lacking} in this data: {listing(absent, 20)}."
            )
        return sentences


def describe_threshold(best: Mapping[str, float] | None) -> str:
    if not best:
        return "Nothing was detected."
    return (
        "With one threshold for all classes, the best F1 is {f1:.3f}, at {threshold:.2f}: "
        "precision {precision:.3f}, recall {recall:.3f}."
    ).format(**best)
