"""Reads published weights from safetensors files, on Hugging Face or on disk."""

import hashlib
import os
import re
from pathlib import Path

import msgspec
import numpy as np

from chainer_det.errors import UserError, listing
from chainer_det.files import read_text, sha256_of, through_cache
from chainer_det.models.weights.npz import Arrays

# The revision of each repository that a built-in name stands for, and the SHA-256 of its weights.
# All of them were trained with ImageNet's mean and deviation.
PINNED = {
    "timm/resnet18.a1_in1k": (
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "timm/resnet34.a1_in1k": (
        "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
        "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2",
    ),
    "timm/resnet50.a1_in1k": (
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
    "timm/vgg16.tv_in1k": (
        "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
        "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
    ),
    "facebook/detr-resnet-50": (
        "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
        "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",
    ),
    "facebook/dinov2-small": (
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
}
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_WEIGHTS = "model.safetensors"
_CONFIGS = ("config.json", "preprocessor_config.json")  # timm's, and that of `transformers`.
_VGG16_STAGES = (2, 2, 3, 3, 3)

Colour = tuple[float, float, float]


class _Config(msgspec.Struct):
    """Holds any file of `_CONFIGS`. timm's older ones have the statistics at the top level."""

    mean: Colour | None = None
    std: Colour | None = None
    image_mean: Colour | None = None
    image_std: Colour | None = None
    pretrained_cfg: "_Config | None" = None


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


def read_normalisation(source: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and deviation, from 0 to 255, of the images that the weights trained on."""
    mean, std = 255 * np.array(_statistics(source), np.float32)[..., None, None]
    return mean, std


def read_vgg16(source: str | Path, mean: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return filters and biases by ChainerCV's layer names, for inputs of 0 to 255 less `mean`.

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
    their_mean, their_std = read_normalisation(source)
    filters = filters / their_std
    layers["conv1_1"] = filters, bias + (filters * (mean - their_mean)).sum(axis=(1, 2, 3))
    return layers


def _statistics(source: str | Path) -> tuple[Colour, Colour]:
    """Read the mean and deviation from the repository's config, or from the one beside a file."""
    on_hub = is_hub_name(source)
    if not on_hub and sha256_of(Path(source)) in (digest for _, digest in PINNED.values()):
        return _IMAGENET
    for name in _CONFIGS:
        path = _download(str(source), name) if on_hub else Path(source).with_name(name)
        if not path.is_file():
            continue
        try:
            config = msgspec.json.decode(read_text(path, 10), type=_Config)
        except msgspec.DecodeError as error:
            raise UserError(f"{path}: not the config of published weights: {error}") from error
        config = config.pretrained_cfg or config
        mean, std = config.mean or config.image_mean, config.std or config.image_std
        if mean and std:
            if min(std) <= 0:
                raise UserError(f"{path}: std must be above 0, but is {std}")
            return mean, std
    raise UserError(
        f"{source}: the mean and std of its training images are unknown. Put its publisher's "
        f"{' or '.join(_CONFIGS)} beside the weights. For weights of your own, write a config.json "
        'with their values, in this form: {"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]}'
    )


def _download(repository: str, name: str = _WEIGHTS) -> Path:
    import huggingface_hub.constants

    revision = PINNED[repository][0] if repository in PINNED else "main"

    def fetch(folder: Path) -> Path:
        for is_damaged in (False, True):
            path = huggingface_hub.hf_hub_download(
                repository, name, revision=revision, cache_dir=folder, force_download=is_damaged
            )
            if _is_intact(Path(path).resolve()):
                return Path(path)
        raise OSError("the file arrives damaged")

    try:
        return through_cache(Path(huggingface_hub.constants.HF_HUB_CACHE), fetch)
    except Exception as error:  # Its HTTP library's errors share no base class with its own.
        cause = str(error).strip().partition("\n")[0]
        wanted = _WEIGHTS if repository in PINNED else f"{_WEIGHTS} and the .json files beside it"
        raise UserError(
            f"cannot download {name} of {repository}: {cause}\n"
            f"Fetch https://huggingface.co/{repository}/resolve/{revision}/{wanted} elsewhere, "
            "and set `model.pretrained=PATH/model.safetensors`."
        ) from error


def _is_intact(blob: Path) -> bool:
    """Check a cached file against its name: a large file's SHA-256, or a small file's Git hash."""
    if re.fullmatch("[0-9a-f]{40}", blob.name):
        content = blob.read_bytes()
        return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() == blob.name
    return not re.fullmatch("[0-9a-f]{64}", blob.name) or sha256_of(blob) == blob.name
