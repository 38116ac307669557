import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import chainer
import chainer.functions as F
import numpy as np
import pytest
from chainer.functions.activation.relu import ReLU

from chainer_det.kernels.cpu import convolution
from chainer_det.kernels.plug import observing_functions, use_kernels
from tests.kernels.support import fast_kernels_for
from tests.support import MODELS, experiment, logged, train


def test_importing_changes_nothing_and_leaving_restores_chainer():
    code = """
from chainer.functions.activation.relu import ReLU
stock = ReLU.forward_cpu
import chainer_det.builder.trainer
from chainer_det.kernels.plug import use_kernels
print(ReLU.forward_cpu is stock)
with use_kernels("fast"):
    print(ReLU.forward_cpu is stock)
print(ReLU.forward_cpu is stock)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "True",
        "False",
        "True",
    ]


def test_an_observer_gets_the_variables_of_its_own_thread_only():
    x, seen, stock_apply = chainer.Variable(np.float32([-1, 2])), [], chainer.FunctionNode.apply

    def note(node, inputs, outputs):
        seen.append((type(node).__name__, inputs, outputs))
        F.exp(outputs[0])  # Not observed, or this would never end.

    with observing_functions(note), ThreadPoolExecutor(1) as other_thread:
        h = F.relu(x)
        other_thread.submit(F.tanh, x).result()
        y = F.maximum(h, np.float32([1, 1]))
    F.sin(x)
    (first, (into_relu,), (from_relu,)), (second, (left, right), (result,)) = seen
    assert (first, second) == ("ReLU", "Maximum")
    assert into_relu is x and from_relu is h and left is h and result is y
    assert right.array.tolist() == [1, 1]
    assert chainer.FunctionNode.apply is stock_apply


@pytest.mark.parametrize("family", MODELS)
def test_fast_and_stock_give_the_same_loss_curve(family):
    experiment(family)
    for kernels in ("fast", "stock"):
        with mock.patch.object(convolution, "convolve", wraps=convolution.convolve) as spy:
            train(
                kernels,
                f"kernels={kernels}",
                "optimizer.lr=1e-3",
                "extensions.log.trigger=[1,iteration]",
            )
        assert spy.called == (kernels == "fast")
    np.testing.assert_allclose(logged("fast", "main/loss"), logged("stock", "main/loss"), 1e-3)


def test_no_gradient_is_computed_for_images_or_frozen_layers():
    def n_gradients(out, *overrides):
        with (
            mock.patch.object(
                convolution, "input_gradient", wraps=convolution.input_gradient
            ) as gx,
            mock.patch.object(
                convolution, "weight_gradient", wraps=convolution.weight_gradient
            ) as gW,
        ):
            train(out, "stop=[1,iteration]", *overrides)
        return gx.call_count, gW.call_count

    assert n_gradients("all") == (13, 14)
    assert n_gradients("heads", "parameters.f={match: extractor, freeze: true}") == (0, 6)


def test_the_proof_that_a_kernel_ran_fails_on_the_fallback():
    relu = [(ReLU, "forward_cpu")]
    with pytest.raises(AssertionError, match="Chainer's own ReLU"), fast_kernels_for(relu):
        F.relu(np.zeros(3, np.float64))
    with pytest.raises(AssertionError, match="never reached"), fast_kernels_for(relu):
        F.tanh(np.zeros(3, np.float32))
    with (
        pytest.raises(AssertionError, match="Chainer's own ReLU"),
        fast_kernels_for(relu),
        use_kernels("stock"),
    ):
        F.relu(np.zeros(3, np.float32))
