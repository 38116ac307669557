from types import SimpleNamespace
from unittest import mock

import chainer
import numpy as np
import pytest
from chainercv.links.model import faster_rcnn as stock
from chainercv.links.model import fpn
from chainercv.utils import assert_is_detection_link

from chainer_det.data.augment.scene import Scene
from chainer_det.kernels.plug import use_kernels
from chainer_det.models.backbones.tiny import Tiny
from chainer_det.models.faster_rcnn.proposals import host_anchors, propose
from chainer_det.models.faster_rcnn.pyramid import FasterRCNN, FasterRCNNFPNResNet50
from chainer_det.models.faster_rcnn.targets import sample_anchors
from chainer_det.models.faster_rcnn.train_chain import FasterRCNNTrainChain, FPNTrainChain
from chainer_det.models.faster_rcnn.vgg import FasterRCNNVGG16
from chainer_det.models.weights.fitting import load_whole
from chainer_det.models.weights.npz import arrays_of
from chainer_det.structures.samples import Sample

BBOX = np.float32([[10, 20, 70, 90], [30, 8, 62, 40], [60, 70, 90, 120]])
LABEL = np.int32([0, 1, 1])
TERMS = ("rpn_loc_loss", "rpn_cls_loss", "roi_loc_loss", "roi_cls_loss")
VGG_SIZES = {"min_size": 96, "max_size": 128, "anchor_scales": [2, 4]}


@pytest.fixture(autouse=True)
def fast_kernels():
    with use_kernels("fast"):
        yield


@pytest.fixture(scope="module")
def vgg():
    np.random.seed(0)
    with use_kernels("fast"):
        model = FasterRCNNVGG16(2, **VGG_SIZES)
    for param in model.extractor.params():
        param.array *= 1.2
    return model


def small_fpn():
    np.random.seed(0)
    return FasterRCNN(2, Tiny(4), min_size=96, max_size=128, channels=8, hidden=16, n_proposals=400)


def images(n):
    return np.random.default_rng(0).uniform(-100, 100, (n, 3, 96, 128)).astype("f")


def terms_of(chain, *inputs):
    reporter, observation = chainer.Reporter(), {}
    reporter.add_observer("main", chain)
    with reporter.scope(observation):
        chain(*inputs)
    return [float(observation[f"main/{name}"].array) for name in TERMS]


@pytest.fixture
def same_draws(monkeypatch):
    """Both sides keep the first candidates. ChainerCV draws those to keep, or those to drop."""
    first = SimpleNamespace(choice=lambda index, size, replace: index[:size])
    monkeypatch.setattr(
        np.random, "choice", lambda index, size, replace: index[len(index) - size :]
    )
    monkeypatch.setattr(np.random, "randint", lambda high, size=None: np.arange(size or 1))
    return lambda: mock.patch("numpy.random.default_rng", lambda _: first)


def test_vgg16_losses_are_chainercvs(vgg, same_draws):
    x = images(1)
    theirs = stock.FasterRCNNTrainChain(
        vgg.copy("share"),
        anchor_target_creator=stock.AnchorTargetCreator(n_sample=16),
        proposal_target_creator=stock.ProposalTargetCreator(n_sample=4000),
    )
    theirs.faster_rcnn.head.__class__ = stock.VGG16RoIHead
    expected = terms_of(theirs, x, BBOX[None], LABEL[None], np.ones(1))
    with same_draws():
        found = terms_of(
            FasterRCNNTrainChain(vgg.copy("share"), n_anchors=16, n_rois=4000), x, [BBOX], [LABEL]
        )
    assert min(expected) > 0
    np.testing.assert_allclose(found, expected, 1e-4)


def test_pyramid_losses_are_chainercvs(same_draws):
    model, x = small_fpn(), images(2)
    bboxes, labels = [BBOX, BBOX[:1] + 3], [LABEL, LABEL[:1]]
    maps = model.extractor(x)
    locs, confs = model.rpn(maps)
    anchors = model.rpn.anchors(h.shape[2:] for h in maps)
    expected = list(fpn.rpn_loss(locs, confs, anchors, [(96, 128)] * 2, bboxes))
    rois, indices = model.rpn.decode(locs, confs, anchors, x.shape)
    rois, indices = np.vstack([rois, *bboxes]), np.hstack([indices, np.int32([0, 0, 0, 1])])
    # On one level, since ChainerCV orders its candidates by level before it draws.
    model.bbox_head._canonical_level = -9
    rois, indices, *truth = fpn.bbox_head_loss_pre(
        *model.bbox_head.distribute(rois, indices), model.bbox_head.std, bboxes, labels
    )
    outputs = fpn.BboxHead.forward(model.bbox_head, maps, rois, indices)
    expected += fpn.bbox_head_loss_post(*outputs, indices, *truth, 2)
    with same_draws():
        found = terms_of(FPNTrainChain(model), x, bboxes, labels)
    np.testing.assert_allclose(found, [term.array for term in expected], 1e-4)


def test_head_targets_follow_their_rois_across_levels():
    """With a head that ignores the level, the losses cannot depend on how RoIs are spread."""

    def losses(canonical_level):
        model = small_fpn()
        head = model.bbox_head
        head._canonical_level = canonical_level

        def from_corners(maps, rois, indices):
            values = chainer.Variable(np.vstack(rois) / 50)
            return chainer.functions.stack([values] * 3, 1), values[:, :3]

        head.forward = from_corners
        return terms_of(FPNTrainChain(model), images(1), [BBOX], [LABEL], None, None, [0])

    np.testing.assert_allclose(losses(4), losses(-9), 1e-5)


@pytest.mark.parametrize(
    "extra",
    [[50, 60, 50, 60], [-50, -50, -10, -10], [0, 0, 2, 2]],
    ids=["empty", "outside", "corner"],
)
def test_a_box_that_touches_no_anchor_leaves_the_sample_alone(vgg, extra):
    anchors = FasterRCNNTrainChain(vgg.copy("share")).anchors((600, 800))
    inside = (anchors[:, :2] >= 0).all(axis=1) & (anchors[:, 2:] <= (600, 800)).all(axis=1)
    without, spoilt = (
        sample_anchors(anchors, inside, np.float32(bbox), 256, 0.5, np.random.default_rng(0))
        for bbox in (BBOX, [*BBOX, extra])
    )
    assert 0 < without.label.sum() < 64 and len(without.label) == 256
    np.testing.assert_array_equal(spoilt.chosen, without.chosen)


@pytest.mark.parametrize("family", ["vgg", "pyramid"])
def test_batches_of_awkward_images_train_in_float32(vgg, device, family):
    model = vgg.copy("copy") if family == "vgg" else small_fpn()
    chain = FasterRCNNTrainChain(model, n_rois=8) if family == "vgg" else FPNTrainChain(model)
    chain.to_device(device)
    rng, none = np.random.default_rng(0), (np.empty((0, 4), "f"), np.empty(0, "i"))
    degenerate = (np.float32([[5, 5, 5, 40], [300, 300, 400, 400], [0, 0, 2, 2]]), LABEL)
    scenes = [
        Scene(Sample.of(rng.integers(0, 256, (*size, 3), np.uint8), *truth))
        for size, truth in (
            ((96, 128), (BBOX, LABEL)),
            ((128, 70), none),
            ((96, 96), degenerate),
            ((12, 128), (np.float32([[1, 1, 9, 30]]), LABEL[:1])),  # Smaller than every anchor.
        )
    ]
    for batch in (scenes, scenes[1:2], scenes[3:]):
        chain.cleargrads()
        loss = chain(*chain.converter([chain.encoder(scene, rng) for scene in batch]))
        loss.backward()
        assert loss.dtype == np.float32 and 0 < float(loss.array) < np.inf
        grads = [p.grad for p in chain.params() if p.grad is not None]
        assert grads and all(g.dtype == np.float32 and device.xp.isfinite(g).all() for g in grads)


def test_the_loss_of_a_batch_is_the_mean_of_its_images(vgg):
    chain, x = FasterRCNNTrainChain(vgg.copy("share"), n_rois=8), images(2)
    truths = [(BBOX, LABEL), (BBOX[:1], LABEL[:1])]
    alone = [
        terms_of(chain, x[i : i + 1], [b], [c], None, None, [i]) for i, (b, c) in enumerate(truths)
    ]
    np.testing.assert_allclose(
        terms_of(chain, x, *zip(*truths), None, None, [0, 1]), np.mean(alone, 0), 1e-4
    )


def assert_same_predictions(model, reference):
    img = images(1)[0] + 120
    model.score_thresh = reference.score_thresh = 0.2
    expected = reference.predict([img])
    assert arrays_of(model).keys() == arrays_of(reference).keys()
    has_area = (expected[0][0][:, 2:] > expected[0][0][:, :2]).all(axis=1)
    assert has_area.sum() > 3
    for (ours,), (theirs,) in zip(model.predict([img]), expected):
        np.testing.assert_allclose(ours, theirs[has_area], atol=1e-2)


def test_vgg16_predicts_as_chainercv_does(vgg):
    reference = stock.FasterRCNNVGG16(2, vgg_initialW=0, **VGG_SIZES)
    reference.copyparams(vgg)
    assert_same_predictions(vgg, reference)


def test_resnet50_takes_chainercvs_weights_and_predicts_the_same():
    np.random.seed(0)
    reference = fpn.FasterRCNNFPNResNet50(2, min_size=96, max_size=128)
    reference.extractor.base.conv1.bn.gamma.array *= 1e-3
    reference.predict([images(1)[0]])
    model = FasterRCNNFPNResNet50(2, min_size=96, max_size=128)
    load_whole(model, arrays_of(reference))
    assert_same_predictions(model, reference)


def test_chainercvs_contract(device):
    model = small_fpn()
    model.to_device(device)
    model.use_preset("evaluate")
    assert_is_detection_link(model, 2)


def test_proposals_are_chainercvs():
    rpn, rng = fpn.RPN((1 / 8, 1 / 16)), np.random.default_rng(0)
    rpn._train_nms_limit_pre, rpn._train_nms_limit_post = 100, 60
    levels = host_anchors(rpn, ((8, 10), (4, 5)))
    locs, logits = (
        [chainer.Variable(rng.normal(size=(2, len(a), *last)).astype("f")) for a in levels]
        for last in ((4,), ())
    )
    rois, images = rpn.decode(locs, logits, rpn.anchors(((8, 10), (4, 5))), (2, 3, 64, 80))
    for i, ours in enumerate(propose(rpn, locs, logits, levels, (64, 80))):
        np.testing.assert_allclose(ours, rois[images == i], atol=1e-4)
