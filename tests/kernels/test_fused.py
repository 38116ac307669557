from unittest import mock

import chainer
import chainer.functions as F
import numpy as np
import pytest

from chainer_det.kernels import fused
from chainer_det.kernels.half import half_precision
from chainer_det.kernels.plug import use_kernels
from chainer_det.models.backbones.base import map_sizes
from chainer_det.models.backbones.resnet import ResNet18, _Block
from chainer_det.models.inputs import run_on_zeros
from chainer_det.training.update.updater import compute_loss
from tests.support import build, write


def block_results(kernels, device, bottleneck, stride, width, twice):
    np.random.seed(0)
    block = _Block(width, width, stride, bottleneck, frozen_bn=True)
    for unit in block.children():
        for array in (unit.bn.gamma.array, unit.bn.beta.array, unit.bn.avg_mean, unit.bn.avg_var):
            array[:] = np.random.uniform(0.3, 1.5, len(array))
    x = chainer.Variable(device.send(np.random.normal(size=(2, width, 13, 14)).astype("f")))
    block.to_device(device)
    with use_kernels(kernels, 2):
        y = block(x)
        loss = F.sum(y * y)
        if twice:
            loss = F.sum(chainer.grad([loss], [x], enable_double_backprop=True)[0] ** 2)
        grads = chainer.grad([loss], [x, *(unit.conv.W for unit in block.children())])
    return [chainer.backends.cuda.to_cpu(result.array) for result in (y, *grads)]


@pytest.mark.parametrize("case", [(False, 1, 20, False), (True, 2, 5, False), (False, 1, 4, True)])
def test_a_residual_block_agrees_with_stock_chainer(case, device):
    with mock.patch.object(fused, "FusedLayer", wraps=fused.FusedLayer) as layers:
        expected = block_results("stock", chainer.get_device("@numpy"), *case)
        assert not layers.called
        found = block_results("fast", device, *case)
    assert layers.call_count == len(found) - 2
    for ours, theirs in zip(found, expected):
        assert np.abs(ours - theirs).max() < 1e-4 * np.abs(theirs).max()


def test_a_resnet_declares_the_sizes_of_its_maps():
    backbone = ResNet18()
    with use_kernels():
        for size in ((33, 64), (50, 97)):
            assert map_sizes(backbone, size) == [
                h.shape[2:] for h in run_on_zeros(backbone, 1, 3, *size)
            ]


def bytes_held(loss):
    """Of the arrays in the graph, without the parameters."""
    arrays, seen, waiting = {}, set(), [loss.creator_node]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            kept = [
                x.data
                for x in node.inputs
                if not isinstance(x.get_variable_or_none(), chainer.Parameter)
            ]
            kept += [*(node._retained_output_data or ()), *vars(node).values()]
            arrays |= {id(a): a.nbytes for a in kept if isinstance(a, np.ndarray)}
            waiting += [x.creator_node for x in node.inputs]
    return sum(arrays.values())


def test_mixed16_holds_a_third_less_for_the_backward_pass():
    write("exp.yaml", "extends: quickstart")
    updater = build(
        "out=run", "device=cpu", "data.workers=0", "data.valid.length=1", "data.train.length=12"
    ).updater
    chain, batch = updater.get_optimizer("main").target, updater.get_iterator("main").next()
    with use_kernels():
        full = bytes_held(compute_loss(chain, updater.converter, batch, chain.device))
        with half_precision():
            half = bytes_held(compute_loss(chain, updater.converter, batch, chain.device))
    assert half < 0.65 * full


def test_frozen_stages_leave_nothing_in_the_graph():
    x = np.zeros((1, 3, 32, 32), "f")
    with use_kernels():
        maps = ResNet18(frozen_bn=True, frozen_stages=2)(x)
        for_the_image = ResNet18(frozen_bn=True, frozen_stages=2)(chainer.Variable(x))
    assert [h.creator is None for h in maps] == [True, False, False, False]
    assert for_the_image[0].creator is not None
