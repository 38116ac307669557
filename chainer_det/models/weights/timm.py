"""ImageNet weights from timm's safetensors files, on Hugging Face or on disk."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from chainer_det.errors import UserError, listing
from chainer_det.models.inputs import IMAGENET_MEAN
from chainer_det.models.weights.fitting import assign
from chainer_det.models.weights.npz import Arrays, arrays_of

_IMAGENET_STD = 255 * np.array([0.229, 0.224, 0.225], np.float32)[:, None, None]
_VGG16_STAGES = (2, 2, 3, 3, 3)


def is_hub_name(source: str | Path) -> bool:
    looks_like_file = Path(source).suffix in (".npz", ".safetensors", ".pth", ".pt", ".bin")
    named = re.fullmatch(r"\w[\w-]*/\w[\w.-]*", str(source))
    return bool(named) and not looks_like_file and not os.path.exists(source)


def is_timm(source: str | Path) -> bool:
    return is_hub_name(source) or Path(source).suffix == ".safetensors"


def read_timm(source: str | Path) -> Arrays:
    import safetensors.numpy

    path = _download(str(source)) if is_hub_name(source) else source
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"{path}: cannot be read as safetensors: {error}") from error


def load_resnet(backbone: Any, source: str | Path) -> None:
    theirs, ours = read_timm(source), arrays_of(backbone)
    names = {path: name for path in ours if (name := backbone.timm_name(path))}
    unfit = [n for p, n in names.items() if n not in theirs or theirs[n].shape != ours[p].shape]
    # A deeper network of the same width has all that a shallower one needs, and more.
    unfit += [
        n for n in theirs if n.endswith("weight") and n[:3] != "fc." and n not in names.values()
    ]
    if unfit:
        raise UserError(f"{source} is not a {type(backbone).__name__}: see {listing(unfit)}")
    assign(backbone, {path: theirs[name] for path, name in names.items()})
    backbone.after_import()


def read_vgg16(source: str | Path, mean: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Filters and biases by ChainerCV's layer names, for inputs that are 0 to 255 less `mean`.

    fc6 and fc7 come as 7x7 and 1x1 convolutions.
    """
    arrays, names, index = read_timm(source), {}, 0
    for stage, depth in enumerate(_VGG16_STAGES, 1):
        for layer in range(1, depth + 1):
            names[f"conv{stage}_{layer}"] = f"features.{index}"
            index += 2
        index += 1
    names |= {"fc6": "pre_logits.fc1", "fc7": "pre_logits.fc2"}
    wanted = [f"{name}.{kind}" for name in names.values() for kind in ("weight", "bias")]
    if absent := [name for name in wanted if name not in arrays]:
        raise UserError(f"{source} is not timm's VGG16: it has no {listing(absent)}")
    layers = {ours: (arrays[f"{n}.weight"], arrays[f"{n}.bias"]) for ours, n in names.items()}
    filters, bias = layers["conv1_1"]
    filters = filters / _IMAGENET_STD
    layers["conv1_1"] = filters, bias + (filters * (mean - IMAGENET_MEAN)).sum(axis=(1, 2, 3))
    return layers


def _download(repository: str) -> str:
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # Its HTTP library's errors share no base class with its own.
        raise UserError(
            f"cannot download {repository}: {str(error).strip().splitlines()[0]}\n"
            f"Fetch https://huggingface.co/{repository}/resolve/main/model.safetensors elsewhere "
            "and set model.pretrained to its path, or set it to null to train from scratch."
        ) from error
