"""Declares what a built-in train chain offers, and divides its loss over ranks and parts."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import chainer
from chainer import Variable

from chainer_det.data.dataset import Dataset
from chainer_det.data.loading.pipeline import Encoder, Pipeline, Transform, Until
from chainer_det.data.tiles import Tiles
from chainer_det.kernels.replay import replayed
from chainer_det.runtime.world import Alone, Communicator, all_gather
from chainer_det.structures.boxes import Array, Size

# What the chain's encoder makes of a scene. Its first member is the image, as HWC uint8.
Encoded = TypeVar("Encoded", bound=tuple[object, ...])
Converter = Callable[..., object]  # Turns a batch and a device into the arguments of a chain.
Normalisers = Mapping[str, float]  # By the name of the term.


class Term(NamedTuple):
    """One term of a loss, before it is divided."""

    sum: Variable
    normaliser: float  # What this rank's images add to the divisor, such as their positives.
    optional: bool = False  # Whether to leave it out if the whole batch adds nothing to that.


Terms = dict[str, Term]


class WholeBatch(NamedTuple):
    """The normalisers of one update, summed over its shares: each part on each rank."""

    normalisers: Normalisers
    n_shares: int

    @classmethod
    def of(cls, parts: Sequence[Normalisers], comm: Communicator) -> "WholeBatch":
        shares = [part for theirs in all_gather(comm, parts) for part in theirs]
        return cls({name: sum(share[name] for share in shares) for name in parts[0]}, len(shares))

    def divide(self, terms: Terms) -> dict[str, Variable]:
        """Scales one share's terms so that their mean over the shares is the whole batch's loss."""
        return {
            name: term.sum / (max(self.normalisers[name], 1) / self.n_shares)
            for name, term in terms.items()
            if self.normalisers[name] or not term.optional
        }


class TrainChain(chainer.Chain, Generic[Encoded]):
    """Calling it with what `converter` returns gives the loss.

    A subclass writes `outputs`, `targets` and `loss`. It never divides by a count of its own,
    since it may see only a share of the batch.
    """

    def __init__(self, model: chainer.Link, encoder: Encoder, comm: Communicator | None) -> None:
        super().__init__()
        with self.init_scope():
            self.model = model
        self.encoder = encoder
        self.comm: Communicator = comm or Alone()

    def pipeline(
        self, dataset: Dataset, augment: Sequence[Transform | Until], tiles: Tiles | None
    ) -> Pipeline:
        """Returns the pipeline that makes this chain's examples."""
        return Pipeline(dataset, augment, self.encoder, tiles)

    @abc.abstractmethod
    def converter(self, batch: Sequence[Encoded], device: object = None) -> tuple[object, ...]:
        """Returns the inputs: the images, then the truth. The images may be on the GPU already."""

    def converter_for_parts(self, batch: Sequence[Encoded]) -> Converter:
        """Returns a converter that treats a part of `batch` as it would within the whole."""
        return self.converter

    def outputs(self, imgs: Array) -> Any:
        """Runs the network on the device. The shapes depend on that of `imgs` alone.

        Training replays it: see `replayed`, which `loss` may use too for a part of fixed shapes.
        """
        return self.model(imgs)

    @abc.abstractmethod
    def targets(self, outputs: Any, *inputs: Any, **named: Any) -> Any:
        """Returns what the outputs should be, on the device. It may use the host to choose that."""

    @abc.abstractmethod
    def loss(self, outputs: Any, targets: Any) -> Terms:
        """Returns the sums of the loss, each with its normaliser."""

    def known_normalisers(self, *inputs: Any, **named: Any) -> Normalisers | None:
        """Returns the normalisers of `loss`, if the inputs alone decide them.

        Otherwise accumulation needs another forward pass to find them.
        """
        return None

    def combine(self, means: dict[str, Variable]) -> Variable:
        """Reports the divided terms, and returns the loss that they add up to."""
        chainer.report(means, self)
        return chainer.functions.add(*means.values())

    def finish_batch(self) -> None:
        """Is called once all parts of a batch have been through `combine`."""

    def terms(self, imgs: Array, *truth: Any) -> Terms:
        outputs = replayed(self.outputs, imgs)
        return self.loss(outputs, self.targets(outputs, imgs, *truth))

    def share_of_loss(self, terms: Terms, whole: WholeBatch) -> Variable:
        loss = self.combine(whole.divide(terms))
        chainer.report({"loss": loss}, self)
        return loss

    def forward(self, imgs: Array, *truth: Any) -> Variable:
        """Returns the loss of a batch that comes in one part on each rank."""
        terms = self.terms(imgs, *truth)
        loss = self.share_of_loss(terms, WholeBatch.of([normalisers_of(terms)], self.comm))
        self.finish_batch()
        return loss

    def anchors(self, input_size: Size) -> Array | None:
        """Returns the anchors for an input of this size, or None if the model has none."""
        return None


def normalisers_of(terms: Terms) -> Normalisers:
    return {name: term.normaliser for name, term in terms.items()}


def pipeline_for(
    chain: chainer.Link, dataset: Dataset, augment: Sequence[Transform | Until], tiles: Tiles | None
) -> Pipeline:
    """Returns the chain's pipeline. A user's chain gets what the last transform returns."""
    if isinstance(chain, TrainChain):
        return chain.pipeline(dataset, augment, tiles)
    return Pipeline(dataset, augment, None, tiles)


def converter_of(chain: chainer.Link) -> Converter:
    return getattr(chain, "converter", chainer.dataset.concat_examples)
