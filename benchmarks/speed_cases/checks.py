"""The parts of gpu.py that check results. Each gets a scratch folder."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from chainer.backends.cuda import to_cpu

from chainer_det import build_trainer, load_config, load_detector
from chainer_det.data import Shapes
from chainer_det.kernels.plug import use_kernels
from chainer_det.runtime.device import gpu_name
from speed_cases import common
from speed_cases.common import Result
from speed_cases.ours import InMemory, keep_finite, trainer_of

DEVICE = "device=0" if common.ON_GPU else "device=cpu"
SMALL = ["data.valid.length=4", "data.batch_size=2", "data.workers=0", "extensions.plot=null"]
_TINY = "backbone: {type: Tiny, width: 4}"
MODELS = {
    "ssd_resnet18": [f"model={{insize: 64, {_TINY}}}"] * (not common.ON_GPU),
    "faster_rcnn_resnet18": [f"model={{min_size: 64, {_TINY}}}"] * (not common.ON_GPU),
    "voc/ssd300": [],
    "voc/ssd512": [],
    "voc/faster_rcnn_vgg16_voc07": ["model.min_size=192"],
    "coco/faster_rcnn_fpn_resnet50": ["model.min_size=192"],
    "coco/faster_rcnn_fpn_resnet101": ["model.min_size=192"],
}
# Rounding can change which anchors and proposals are chosen.
MAX_LOSS_ERROR, MAX_GRADIENT_ERROR = 0.01, 0.05


def one_step(name: str, *settings: str) -> tuple[float, np.ndarray]:
    plain = ("data.batch_size=2", "data.augment=[]", "hooks=null", "gpu={tf32: false}")
    trainer = trainer_of(name, InMemory(2, 120, 160), *plain, *MODELS[name], *settings)
    chain, observation = trainer.updater.get_optimizer("main").target, {}  # type: ignore[var-annotated]
    keep_finite(chain)
    with trainer.reporter.scope(observation):
        trainer.updater.update()
    grads = [to_cpu(p.grad).ravel() for _, p in sorted(chain.namedparams()) if p.requires_grad]
    return observation["main/loss"], np.concatenate(grads)


def agreement(out: str) -> Result:
    """Without a GPU, Chainer's own CPU kernels take its place."""
    result: Result = {"device": gpu_name(0) if common.ON_GPU else "stock CPU kernels"}
    for name in list(MODELS)[: None if common.ON_GPU else 2]:
        with use_kernels("fast", common.N_THREADS):
            loss, grad = one_step(name, "device=cpu")
        with use_kernels("fast" if common.ON_GPU else "stock", common.N_THREADS):
            other_loss, other_grad = one_step(name, DEVICE)
        errors = (
            abs(other_loss / loss - 1),
            float(np.linalg.norm(other_grad - grad) / np.linalg.norm(grad)),
        )
        result[name] = "relative error of the loss {:.1e}, of the gradient {:.1e}".format(*errors)
        if not (errors[0] <= MAX_LOSS_ERROR and errors[1] <= MAX_GRADIENT_ERROR):
            result["failure"] = f"{name} does not agree"
    return result


def train(out: Path, *settings: str, resume: Path | None = None) -> dict[str, Any]:
    size = [] if common.ON_GPU else SMALL
    build_trainer(load_config("quickstart", [f"out={out}", *size, *settings]), resume).run()
    return json.loads((out / "log").read_text())[-1]


def quickstart(folder: str) -> Result:
    """Trains, and passes a snapshot to the CPU and back, the last time in mixed16."""
    out, length = Path(folder), 1500 if common.ON_GPU else 2
    workers = ["data.workers=4"] * common.ON_GPU
    score = train(out, DEVICE, f"stop=[{length},iteration]", *workers)["validation/main/map"]
    result: Result = {"map": score}
    averaging = "updater={type: StandardUpdater, moving_average: 0.9}"
    for settings in (["device=cpu", averaging], [DEVICE, averaging, "precision=mixed16"]):
        snapshot, length = out / f"snapshot_iter_{length}", length + 2
        last = train(out, *settings, f"stop=[{length},iteration]", resume=snapshot)
        result[f"map at {length}, {settings[0]}"] = last["validation/main/map"]
    if common.ON_GPU:
        n_found = len(load_detector(out, device=0).predict([Shapes("valid")[0][0]])[0][0])
        if min(result.values()) < 0.8 or not n_found:
            result["failure"] = f"mAP is below 0.8, or predict found nothing ({n_found})"
    return result


def communicator(folder: str) -> Result:
    """One rank skips the averaging of gradients, so that is called here."""
    name = "pure_nccl" if common.ON_GPU else "naive"
    settings = [f"out={folder}", DEVICE, f"communicator={name}", "stop=[2,iteration]", *SMALL]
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


if __name__ == "__main__":
    common.serve({part.__name__: part for part in (agreement, quickstart, communicator)})
