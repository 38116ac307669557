import chainer
import numpy as np
import pytest
from chainercv.links.model import ssd as stock
from chainercv.utils import assert_is_detection_link, generate_random_bbox
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.data.augment.scene import Scene
from chainer_det.kernels.plug import use_kernels
from chainer_det.models import decoding
from chainer_det.models.backbones.tiny import Tiny
from chainer_det.models.ssd.network import SSD, SSD300, SSD512
from chainer_det.models.ssd.train_chain import SSDTrainChain
from chainer_det.models.weights.npz import arrays_of
from chainer_det.structures.samples import Sample

NO_BOXES = (np.empty((0, 4), "f"), np.empty(0, "i"))


def small_ssd(**options):
    np.random.seed(0)
    return SSD(3, Tiny(4), **{"insize": 96, "extra_channels": 8} | options)


def batch_of(chain, *truths):
    rng = np.random.default_rng(0)
    scenes = [
        Scene(Sample.of(rng.integers(0, 256, (96, 96, 3), np.uint8), *truth)) for truth in truths
    ]
    return chain.converter([chain.encoder(scene, rng) for scene in scenes])


def random_truth(n, seed):
    np.random.seed(seed)
    return generate_random_bbox(n, (96, 96), 3, 70).round(), np.random.randint(3, size=n, dtype="i")


CHAIN = SSDTrainChain(small_ssd())


@given(st.integers(0, 30), st.integers(0, 999))
def test_targets_are_chainercvs(n, seed):
    bbox, label = random_truth(n, seed)
    bbox[n // 2 :][:1] = bbox[:1]  # Two boxes that compete for one anchor.
    offsets, labels = CHAIN.encoder.encode(bbox, label)
    expected_offsets, expected_labels = CHAIN.model.coder.encode(bbox, label)
    np.testing.assert_array_equal(labels, expected_labels)
    np.testing.assert_allclose(offsets[labels > 0], expected_offsets[labels > 0], atol=1e-4)


@given(st.integers(0, 999))
def test_decoding_inverts_encoding(seed):
    anchors, bbox = random_truth(9, seed)[0], random_truth(9, seed + 1)[0]
    np.testing.assert_allclose(
        decoding.decode(anchors, decoding.encode(anchors, bbox)), bbox, atol=1e-3
    )


def test_loss_and_gradients_are_chainercvs(device):
    chain = SSDTrainChain(small_ssd())
    chain.to_device(device)
    x, offsets, labels = batch_of(chain, random_truth(3, 0), random_truth(1, 1))
    results = []
    for loss in (
        lambda: chain(x, offsets, labels),
        lambda: sum(stock.multibox_loss(*chain.model(x), *device.send((offsets, labels)), 3)),
    ):
        chain.cleargrads()
        value = loss()
        value.backward()
        results.append([value.array, *(p.grad for _, p in sorted(chain.namedparams()))])
    for ours, theirs in zip(*results):
        assert ours.dtype == np.float32
        device.xp.testing.assert_allclose(ours, theirs, 1e-3, 1e-5)


@pytest.mark.parametrize(
    "truth", [NO_BOXES, (np.float32([[5, 5, 5, 9], [200, 200, 300, 300]]), np.int32([0, 1]))]
)
def test_a_batch_without_sound_boxes_teaches_background(device, truth):
    chain = SSDTrainChain(small_ssd())
    chain.to_device(device)
    optimizer = chainer.optimizers.SGD(0.01).setup(chain)
    inputs = batch_of(chain, truth, truth)
    before = float(chain(*inputs).array)
    for _ in range(5):
        optimizer.update(chain, *inputs)
    assert 0 < float(chain(*inputs).array) < before


def test_prediction_survives_large_logits_and_stays_in_the_image(device):
    model = small_ssd()
    for layer in model.multibox.conf:
        layer.b.array[2::4] = 100
    model.to_device(device)
    assert_is_detection_link(model, 3)
    (bbox,), (label,), (score,) = model.predict([np.zeros((3, 50, 200), "f")])
    assert set(label) == {1} and (score == 1).all()
    assert bbox.min() == 0 and bbox.max(axis=0)[2:].tolist() == [50, 200]


@pytest.mark.parametrize(("insize", "min_stride"), [(33, 4), (100, 8), (300, 16)])
def test_any_input_size(insize, min_stride):
    model = small_ssd(insize=insize, min_stride=min_stride, aspect_ratios=[2, 3])
    locs, _ = model(np.zeros((2, 3, insize, insize), "f"))
    assert locs.shape == (2, len(model.coder._default_bbox), 4)
    assert model.extractor.grids[0] == -(-insize // min_stride) and model.extractor.grids[-1] <= 2


@pytest.mark.parametrize(("ours", "theirs"), [(SSD300, stock.SSD300), (SSD512, stock.SSD512)])
def test_chainercvs_weights_load_and_predict_the_same(ours, theirs):
    np.random.seed(0)
    img = np.random.uniform(0, 255, (3, 120, 90)).astype("f")
    with use_kernels("fast"):
        reference = theirs(2)
        reference.score_thresh = 0.45
        expected = reference.predict([img])
        chainer.serializers.save_npz("theirs.npz", reference, compression=False)
        model = ours(2, pretrained="theirs.npz")
        model.score_thresh = 0.45
        found = model.predict([img])
    assert arrays_of(model).keys() == arrays_of(reference).keys()
    assert len(expected[0][0]) > 5
    mine, other = (np.column_stack([part for (part,) in each]) for each in (found, expected))
    np.testing.assert_allclose(mine[:, 4:], other[:, 4:], atol=1e-2)
    # Rounding decides the order of detections whose scores tie.
    twins = np.abs(mine[:, None] - other).max(axis=2).argmin(axis=1)
    assert sorted(twins) == list(range(len(other)))
    np.testing.assert_allclose(mine, other[twins], atol=1e-2)
    np.testing.assert_allclose(other[twins, 5], other[:, 5], atol=1e-6)
