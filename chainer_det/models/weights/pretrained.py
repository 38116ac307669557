"""Loads `pretrained` for ChainerCV's models: a name, a Hugging Face repository or a file."""

import contextlib
import http.client
import logging
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import chainer
import chainercv

from chainer_det.errors import UserError, errors_at, listing, suggest
from chainer_det.files import through_cache
from chainer_det.models.weights import timm
from chainer_det.models.weights.fitting import load_what_fits
from chainer_det.models.weights.layout import WeightLayout
from chainer_det.models.weights.npz import Arrays, read_metadata, read_npz

DOWNLOAD_TIMEOUT = 30  # A download fails after this many seconds of silence.
_CLASS_NAMES = {
    "voc07": chainercv.datasets.voc_bbox_label_names,
    "voc0712": chainercv.datasets.voc_bbox_label_names,
    "coco": chainercv.datasets.coco_bbox_label_names,
}

logger = logging.getLogger(__name__)


def require_source(source: str | Path, names: Sequence[str]) -> None:
    """Refuse a `pretrained` that is not a name, a repository or a file, without downloading it."""
    if source not in names and not timm.is_hub_name(source) and not Path(source).is_file():
        raise UserError(
            f"pretrained: {source} is not a file or a known name{suggest(source, names)}"
        )


def load_chainercv_model(
    model: chainer.Link,
    source: str | Path,
    urls: Mapping[str, str],
    layout: WeightLayout,
    from_timm: Callable[[str | Path], Arrays] | None = None,
    label_names: Sequence[str] | None = None,
) -> None:
    """Load weights into a model that ChainerCV publishes. The whole backbone must fit."""
    their_names = _CLASS_NAMES.get(str(source))
    if from_timm and timm.is_timm(source):
        arrays = from_timm(source)
    elif source in urls:
        arrays = _download(urls[str(source)])
    else:
        arrays, their_names = read_npz(Path(source)), read_metadata(Path(source)).get("label_names")
    with errors_at(f"pretrained: {source}"):
        fit = load_what_fits(model, arrays, layout, their_names, label_names)
    unloaded = [name for name in (*fit.missing, *fit.misshapen) if not name.endswith("/N")]
    lacking = [name for name in unloaded if name.startswith(layout.backbone)]
    if lacking:
        raise UserError(f"pretrained: {source} has nothing that fits {listing(lacking)}")
    logger.info(f"pretrained: {source}: {fit.describe()}")


def urls_of(*tables: Mapping[str, Mapping[str, object]]) -> dict[str, str]:
    """Return the addresses in ChainerCV's `_models` tables."""
    return {name: str(entry["url"]) for table in tables for name, entry in table.items()}


def _download(url: str) -> Arrays:
    # ChainerCV calls urlretrieve, which takes no time-out but the default of all sockets.
    default_timeout, usual_root = socket.getdefaulttimeout(), chainer.dataset.get_dataset_root()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return through_cache(Path(usual_root), lambda root: _fetch(url, root))
    except (OSError, http.client.HTTPException) as error:
        raise UserError(
            f"cannot download {url}: {error}\nFetch that file elsewhere and set model.pretrained "
            "to its path. The VGG16 models also take `model.pretrained=timm/vgg16.tv_in1k`."
        ) from error
    finally:
        socket.setdefaulttimeout(default_timeout)
        chainer.dataset.set_dataset_root(usual_root)


def _fetch(url: str, root: Path) -> Arrays:
    """Read the file from the cache at `root`. Download it if it is absent or damaged."""
    cached = root / "pfnet/chainercv/models" / url.rpartition("/")[2]
    with contextlib.suppress(UserError):  # ZIP's checksums show any damage.
        return read_npz(cached)
    cached.unlink(missing_ok=True)
    chainer.dataset.set_dataset_root(str(root))
    return read_npz(Path(chainercv.utils.download_model(url)))
