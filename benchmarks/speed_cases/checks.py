"""The cases of gpu.py that check results. Each runs in a scratch folder."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from chainer.backends.cuda import to_cpu

from chainer_det import build_trainer, load_config, load_detector
from chainer_det.data import Shapes
from chainer_det.kernels.gpu import convolution
from chainer_det.kernels.plug import Kernels, use_kernels
from chainer_det.registry import FAMILIES
from chainer_det.runtime.device import gpu_name
from speed_cases import common
from speed_cases.common import Result
from speed_cases.ours import keep_finite

SMALL = ["data.valid.length=4", "data.batch_size=2", "data.workers=0", "extensions.plot=null"]
SMALL += ["data.train.length=8", "model.insize=64", "model.backbone.width=4"]
SAME_STEPS = [
    "data.train={type: Shapes, length: 8, size: 160}",
    *("data.valid=null", "data.batch_size=2", "data.workers=0", "data.augment=[]"),
    *("model.pretrained=null", "optimizer={type: MomentumSGD, lr: 1e-7}", "parameters=null"),
    *("hooks=null", "updater=null", "extensions=null", "stop=[9,iteration]", "gpu={tf32: false}"),
]
# The largest relative errors of the loss and of the gradient. Rounding can change which anchors
# and proposals are chosen, and which units a ReLU lets through.
TOLERANCES = {"float32": (0.01, 0.05), "mixed16": (0.03, 0.25)}


def last_step(
    config: str, n_steps: int, kernels: Kernels, *settings: str
) -> tuple[float, np.ndarray]:
    """Returns its loss and all its gradients."""
    settings = (*SAME_STEPS, *settings, f"kernels={kernels}", f"out={tempfile.mkdtemp(dir='.')}")
    trainer = build_trainer(load_config(config, settings))
    chain = trainer.updater.get_optimizer("main").target
    keep_finite(chain)
    observation: dict[str, float] = {}
    with use_kernels(kernels, common.N_THREADS), trainer.reporter.scope(observation):
        for _ in range(n_steps):
            trainer.updater.update()
    grads = [to_cpu(p.grad).ravel() for _, p in sorted(chain.namedparams()) if p.requires_grad]
    return observation["main/loss"], np.concatenate(grads)


def agreement(config: str, n_steps: int, *settings: str) -> Result:
    """Compares the GPU with Chainer's own CPU code, which also needs next to no compiling."""
    loss, grad = last_step(config, n_steps, "stock", "device=cpu", *settings)
    result: Result = {"device": gpu_name(0)}
    failures = []
    for precision, limits in TOLERANCES.items():
        scale = ["loss_scale=32"] * (precision == "mixed16")
        on_gpu = ["device=0", f"precision={precision}", *scale, *settings]
        try:
            found_loss, found_grad = last_step(config, n_steps, "fast", *on_gpu)
        except Exception as error:
            failures.append(f"{precision}: {error!r}")
            continue
        errors = (
            abs(found_loss / loss - 1),
            float(np.linalg.norm(found_grad - grad) / np.linalg.norm(grad)),
        )
        result[precision] = dict(zip(("loss_error", "gradient_error"), errors))
        if not np.less_equal(errors, limits).all():
            failures.append(f"{precision} does not agree with the CPU")
    return result | ({"failure": "; ".join(failures)} if failures else {})


def family(name: str) -> Result:
    """Its smallest model takes enough steps for the last to be a replayed one, if any is."""
    (model,) = (family.smallest_model for family in FAMILIES if family.name == name)
    Path("family.yaml").write_text(f"model: {model}")
    return agreement("family.yaml", 4, *["data.train.masks=true"] * ("mask" in model))


def recipe(name: str, *settings: str) -> Result:
    return agreement(name, 1, *settings)


def train(*settings: str, resume: str | None = None) -> float:
    """Returns the last mAP."""
    build_trainer(load_config("quickstart", ["out=run", *settings]), resume).run()
    return json.loads(Path("run/log").read_text())[-1]["validation/main/map"]


def quickstart(size: str) -> Result:
    """Trains, and passes a snapshot to the CPU and back, the last time in mixed16."""
    length, plain = (2, SMALL) if size == "small" else (1500, ["data.workers=4"])
    result: Result = {"map": train("device=0", f"stop=[{length},iteration]", *plain)}
    plain = [*plain, "updater={type: StandardUpdater, moving_average: 0.9}"]
    for settings in (["device=cpu", "kernels=stock"], ["device=0", "precision=mixed16"]):
        snapshot, length = f"run/snapshot_iter_{length}", length + 2
        score = train(*plain, *settings, f"stop=[{length},iteration]", resume=snapshot)
        result[f"map at {length}, {settings[0]}"] = score
    n_found = len(load_detector("run", device=0).predict([Shapes("valid")[0][0]])[0][0])
    if size != "small" and not (min(result.values()) >= 0.8 and n_found):
        result["failure"] = f"mAP is below 0.8, or predict found nothing ({n_found})"
    return result


def communicator() -> Result:
    """One rank skips the averaging of gradients, so that is called here."""
    settings = ["out=run", "device=0", "communicator=pure_nccl", "stop=[2,iteration]", *SMALL]
    trainer = build_trainer(load_config("quickstart", settings))
    trainer.run()
    chain = trainer.updater.get_optimizer("main").target
    before = [to_cpu(param.grad).copy() for param in chain.params()]
    for param in chain.params():
        param.grad = chain.xp.ascontiguousarray(param.grad)
    trainer.updater.comm.multi_node_mean_grad(chain)
    same = all(np.array_equal(to_cpu(p.grad), grad) for p, grad in zip(chain.params(), before))
    result = {"communicator": type(trainer.updater.comm).__name__}
    return result if same else result | {"failure": "the mean over one rank changed a gradient"}


def on_cudnn(case: Callable[..., Result]) -> Callable[..., Result]:
    """Also fails if im2col ran for more than cuDNN's comparisons, even without a warning."""

    def checked(*arguments: str) -> Result:
        excess = [0]

        def counted(function: Any, change: int) -> Any:
            def call(*args: object) -> object:
                excess[0] += change
                return function(*args)

            return call

        plain = {kind: counted(function, 1) for kind, function in convolution._IM2COL.items()}
        with (
            mock.patch.dict(convolution._IM2COL, plain),
            mock.patch.object(convolution, "_agree", counted(convolution._agree, -1)),
        ):
            result = case(*arguments)
        if excess[0]:
            fault = f"{excess[0]} convolutions fell back from cuDNN"
            result["failure"] = "; ".join(filter(None, (result.get("failure"), fault)))
        return result

    return checked


if __name__ == "__main__":
    cases: list[Callable[..., Result]] = [family, recipe, quickstart, communicator]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        common.serve({case.__name__: on_cudnn(case) for case in cases})
