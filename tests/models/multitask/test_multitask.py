import chainer
import chainer.functions as F
import numpy as np
import onnxruntime
import pytest
from chainer import Variable

from chainer_det import load_detector
from chainer_det.data import Shapes
from chainer_det.kernels.plug import use_kernels
from chainer_det.models.backbones.tiny import Tiny
from chainer_det.models.inputs import run_on_zeros
from chainer_det.models.multitask.bilinear import resize
from chainer_det.models.multitask.decoders import Decoders, ScoreSum
from chainer_det.models.multitask.export import onnx_graph
from chainer_det.models.multitask.loss_weights import DynamicSplit, FixedSplit, LearnedWeights
from chainer_det.models.multitask.network import (
    CLASS_ROWS,
    MultiTaskSSD,
    MultiTaskSSD300,
    MultiTaskSSD512,
)
from chainer_det.models.multitask.train_chain import MultiTaskTrainChain
from chainer_det.models.weights.fitting import load_what_fits
from chainer_det.models.weights.layout import WeightLayout
from chainer_det.models.weights.npz import arrays_of
from chainer_det.onnx.graph import Graph, Value
from tests import support
from tests.support import arrays, blank_image, experiment, logged, needs_mpi, train, write

GRIDS = {MultiTaskSSD300: (38, 19, 10, 5, 3, 1), MultiTaskSSD512: (64, 32, 16, 8, 4, 2, 1)}
DYNAMIC = [
    # Half of the images have no mask, so that some ranks and parts have no labelled pixel.
    "data.train=[{type: Shapes, length: 4, size: 64, masks: true}, {type: CSV, annotations: a.csv}]",
    "data.valid={type: Shapes, split: valid, length: 11, size: 64, masks: true}",
    "train_chain={type: MultiTaskTrainChain, weighting: dynamic, period: 2}",
    "extensions.validation={type: SemanticSegmentationEvaluator, trigger: [5, iteration]}",
    "extensions.log.trigger=[1,iteration]",
    "optimizer.lr=1e-3",
    "stop=[5,iteration]",
]


def scalar(value):
    return Variable(np.array(value, np.float32))


def random_maps(widths, grids):
    rng = np.random.default_rng(0)
    return [Variable(rng.normal(size=(1, w, n, n)).astype("f")) for w, n in zip(widths, grids)]


def test_the_number_of_parameters_is_the_originals(monkeypatch):
    for kind in (chainer.initializers.Normal, chainer.initializers.Uniform):
        monkeypatch.setattr(kind, "__call__", lambda self, array: array.fill(0))
    with use_kernels("fast"):
        assert MultiTaskSSD300(20, attention=True).count_params() == 123_450_693


@pytest.mark.parametrize("kind", GRIDS)
@pytest.mark.parametrize("attention", [False, True])
def test_every_decoder_layer_runs_and_every_cell_is_reached(kind, attention):
    widths = [2] * len(GRIDS[kind])
    tasks = ("detection", "segmentation")
    decoders = Decoders(tasks, widths, kind._enlargements, 3, attention)
    head = ScoreSum(3, widths, kind._score_enlargements)
    params = [*decoders.params(), *head.params()]
    for param in params:
        param.array[...], param.grad = 0.05 * (param.ndim > 1), None
    # Only the coarsest map has a signal, so a hole in an enlargement would stay 0.
    maps = [h * 0 + (h.shape[2] == 1) for h in random_maps(widths, GRIDS[kind])]
    decoded = decoders(maps)
    assert all(h.array.min() > 0 for h in decoded["detection"]) and head(maps, (70, 70)).array.all()
    sum(map(F.sum, [*decoded["detection"], head(decoded["segmentation"], (70, 70))])).backward()
    assert all(param.grad is not None for param in params)


def test_a_mask_head_serves_reordered_classes():
    def with_head():
        model = chainer.Chain()
        with model.init_scope():
            model.mask_head = ScoreSum(4, [2, 2], [(2, 2, 0)])
        return model

    old, new, maps = with_head(), with_head(), random_maps([2, 2], [4, 2])
    load_what_fits(new, arrays_of(old), WeightLayout((), CLASS_ROWS), "abc", "cab")
    before, after = (model.mask_head(maps, (8, 8)).array for model in (old, new))
    np.testing.assert_allclose(after, before[:, [0, 3, 1, 2]], atol=1e-6)


@pytest.mark.parametrize("size", [(13, 9), (3, 4)])
def test_resizing_and_its_gradient_are_chainers(size):
    results = []
    for function in (resize, lambda x, size: F.resize_images(x, size, align_corners=False)):
        x = Variable(np.random.default_rng(0).normal(size=(2, 3, 5, 6)).astype("f"))
        F.sum(F.square(y := function(x, size))).backward()
        results.append({"y": y.array, "gradient": x.grad})
    support.assert_same_arrays(*results, 1e-5)


def test_the_fixed_and_dynamic_splits_give_the_originals_values():
    assert FixedSplit(0.25)(scalar(4), scalar(2)).item() == 5
    weights, splits = DynamicSplit(0.5, period=2), []
    for losses in ((10, 2), (6, 1.9), (5, 1.8), (4, 1.7)):
        weights.observe(*losses)
        splits.append(weights.split)
    assert splits == pytest.approx([0.5, 0.4869, 0.4869, 0.567225])


def test_batches_without_masks_leave_the_masks_trend_alone():
    weights = DynamicSplit(0.5, period=1)
    weights.observe(10, 0)
    assert weights.split == 0.5
    for mask_loss in (2, 0, 0):
        weights.observe(10, mask_loss)
    assert weights.split == 0.5


@pytest.mark.parametrize("kind", [chainer.optimizers.SGD, chainer.optimizers.AdamW])
def test_learned_weights_give_the_originals_values_and_do_not_decay(kind):
    ends = []
    for decay in (0, 0.5):
        weights = LearnedWeights()
        a, b = weights.detection.step, weights.mask.step
        a.array[...], b.array[...] = 0.5, -0.5
        optimizer = kind().setup(weights)
        optimizer.weight_decay_rate = decay
        optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(decay))
        weights.cleargrads()
        (loss := weights(scalar(4), scalar(2))).backward()
        assert [loss.item(), a.grad, b.grad] == pytest.approx(
            [6.223565, -0.426123, -2.297443], 1e-5
        )
        for _ in range(3):
            optimizer.update(weights, scalar(4), scalar(2))
        ends.append((weights.detection.value, weights.mask.value))
    assert ends[0] == ends[1] and ends[0][0] > 0.5


def test_the_mask_loss_is_the_mean_over_labelled_pixels():
    model = MultiTaskSSD(2, Tiny(2), insize=32, detection=False, mask_channels=4)
    rng = np.random.default_rng(0)
    x, masks = rng.normal(0, 50, (2, 3, 32, 32)).astype("f"), rng.integers(-1, 3, (2, 32, 32))
    masks[1] = -1
    log_odds = F.log_softmax(model(x).mask_logits).array[0]
    known = np.take_along_axis(log_odds, masks[:1], axis=0)[masks[:1] >= 0]
    assert MultiTaskTrainChain(model)(x, None, None, masks).item() == pytest.approx(-known.mean())


@pytest.mark.parametrize("detection", [True, False])
def test_the_exported_mask_is_the_predicted_one(detection):
    np.random.seed(0)
    model = MultiTaskSSD(3, Tiny(2), insize=64, keep_aspect=True, detection=detection)
    image = Shapes(size=90).pixels(0)[:57]
    g = Graph()
    mask = onnx_graph(g, model, Value(g, "image"))[3]
    graph = g.model({"image": [3, "h", "w"]}, {"mask": (mask, np.int32, ["h", "w"])})
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    (theirs,) = session.run(None, {"image": image.transpose(2, 0, 1).astype("f")})
    (ours,) = model.detect([image])
    assert len(np.unique(ours.class_mask)) > 1 and (theirs == ours.class_mask).mean() > 0.995


def test_a_model_holds_only_the_layers_of_its_tasks():
    def parts(**tasks):
        model = MultiTaskSSD(2, Tiny(2), insize=64, pyramid_channels=4, **tasks)
        outputs = [y is not None for y in run_on_zeros(model, 1, 3, 64, 64)]
        return {path.split("/")[1] for path, _ in model.namedparams()}, outputs

    assert parts(detection=False) == ({"extractor", "mask_head"}, [False, False, True])
    assert parts(segmentation=False) == ({"extractor", "multibox"}, [True, True, False])


def test_it_learns_the_masks_of_a_few_images(device):
    experiment("multitask")
    data = "{type: Shapes, length: 2, size: 64, masks: true}"
    train(
        "run",
        *(
            f"data={{train: {data}, valid: {data}, batch_size: 2, augment: [], overlap: allow}}",
            "stop=[40,iteration]",
        ),
        *("model.mask_channels=16", "optimizer={type: Adam, lr: 0.02}", "extensions=null"),
        "train_chain={type: MultiTaskTrainChain, weighting: learned}",
        f"device={'cpu' if device.xp is np else 0}",
    )
    shapes, detector = Shapes(length=2, size=64, masks=True), load_detector("run")
    (found,), true = detector.predictor.detect([shapes.pixels(0)]), shapes.mask(0)
    assert ((found.class_mask == true) & (true > 0)).sum() > 0.6 * (
        (found.class_mask > 0) | (true > 0)
    ).sum()


@pytest.fixture(scope="module")
def dynamic_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dynamic")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        experiment("multitask")
        write("a.csv", "".join(f"{blank_image(f'{i}.png')},5,5,30,40,star\n" for i in range(4)))
        train("run", *DYNAMIC)
    return folder


def test_the_dynamic_split_resumes_bit_for_bit(dynamic_run, monkeypatch):
    monkeypatch.chdir(dynamic_run)
    assert len(set(logged("run", "main/loss/split"))) == 3
    train("resumed", *DYNAMIC, resume="run/snapshot_iter_3")
    support.assert_same_run("run", "resumed")


def test_accumulated_parts_give_the_split_of_the_whole_batch(dynamic_run, monkeypatch):
    monkeypatch.chdir(dynamic_run)
    # Frozen, so that batch norm does not depend on the parts.
    frozen = "parameters={base: {match: /extractor/base, freeze: true}}"
    settings = (*DYNAMIC, frozen, "extensions.validation=null", "stop=[3,iteration]")
    train("whole", *settings)
    train("parts", *settings, "data.batch_size=1", "updater={type: StandardUpdater, accumulate: 4}")
    for key in ("main/loss/split", "main/loss/mask"):
        assert logged("parts", key) == pytest.approx(logged("whole", key), 1e-3) != []


@needs_mpi
def test_two_ranks_have_the_same_split_and_scores(dynamic_run, monkeypatch):
    monkeypatch.chdir(dynamic_run)
    support.run_tool("train", "exp.yaml", *DYNAMIC, "out=two", ranks=2)
    support.assert_same_arrays(arrays("run/best.npz"), arrays("two/best.npz"), 2e-4)
    for key in ("main/loss/split", "main/loss/mask", "validation/main/miou"):
        assert logged("two", key) == pytest.approx(logged("run", key), 1e-3) != []
