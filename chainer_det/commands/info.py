"""Show versions, devices and MPI."""

import argparse
import platform
import shutil
from importlib import metadata
from pathlib import Path

from chainer_det.commands import shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_json(parser)


def run(args: argparse.Namespace) -> None:
    import chainer
    import chainercv
    import threadpoolctl

    from chainer_det.runtime.device import count_gpus
    from chainer_det.runtime.threads import compute_threads
    from chainer_det.runtime.world import Alone, mpi_library

    n_gpus, reason = count_gpus()
    pools = (pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
    facts = {
        "chainer_det": metadata.version("chainer_det"),
        "python": platform.python_version(),
        "chainer": f"{chainer.__version__} ({Path(chainer.__file__).parent})",
        "chainercv": chainercv.__version__,
        "numpy": metadata.version("numpy"),
        "numba": metadata.version("numba"),
        "blas": next((f"{pool['internal_api']} {pool['version']}" for pool in pools), "unknown"),
        "cpu threads": compute_threads(Alone()),
        "gpus": n_gpus or f"none: {reason}",
        "mpi": mpi_library() or "none: install the `mpi` extra to train with several ranks",
        "mpiexec": shutil.which("mpiexec") or "not on the PATH",
    }
    if args.json:
        shared.print_json(args, facts)
    else:
        print("\n".join(f"{name:12} {fact}" for name, fact in facts.items()))
