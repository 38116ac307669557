"""Times chainer_det beside stock Chainer and torchvision, each in its own process.

    python benchmarks/speed.py [--json] [--only CASE ...]

Run it on an idle Linux machine, with the `mpi` and `dev` extras. It takes about 25 minutes on two
cores, and installs PyTorch into benchmarks/.peers on first use.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).absolute().parent
PEERS = ("torch==2.14.1", "torchvision==0.29.1")
# The contender that each case's ratio is taken against.
AGAINST = {
    "ssd300_step": "torchvision",
    "faster_rcnn_step": "torchvision",
    "ssd_resnet18_step": "torchvision",
    "yolov3_step": "torchvision",
    "ssd300_predict": "torchvision",
    "loader": "stock",
    "coco_eval": "stock",
    "two_ranks": "one_rank",
    "ssd_resnet18_threads": "one_thread",
    "finetune_threads": "one_thread",
    "onnx_predict": "onnxruntime",
    "predict_process": "other_install",
    "voc_rescan": "first_scan",
    "yolo_rescan": "first_scan",
}
NOT_IN_STOCK = ("ssd_resnet18_step", "yolov3_step")  # ChainerCV cannot train these.
# Forward and both gradients as a direct convolution counts them, less the image's gradient.
SSD300_STEP_GFLOP = 4 * (3 * 62.75 - 0.31)

Result = dict[str, Any]


def measure(module: str, *arguments: str, threads: int, launcher: tuple[str, ...]) -> Result:
    print(f"{module} {' '.join(arguments)}", file=sys.stderr, flush=True)
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
    done = subprocess.run(
        [*launcher, "-m", f"speed_cases.{module}", *arguments],
        cwd=HERE,
        env=os.environ | dict.fromkeys(names, str(threads)),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"{done.stdout}{done.stderr}\n{module} {arguments[0]} failed")
    return json.loads(done.stdout.splitlines()[-1])


def peer_python(folder: Path) -> str:
    python = str(folder.absolute() / "bin" / "python")
    if not os.path.exists(python):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    if subprocess.run([python, "-c", "import torchvision"], capture_output=True).returncode:
        subprocess.run([python, "-m", "pip", "install", *PEERS], check=True, stdout=sys.stderr)
    return python


def run_case(case: str, args: argparse.Namespace) -> dict[str, Result]:
    here = (sys.executable,)
    if AGAINST[case] not in ("torchvision", "stock", "one_rank"):
        timed = measure("in_turns", case, args.other_python, threads=args.threads, launcher=here)
        return {name: {"seconds": timed[name]} for name in ("chainer_det", AGAINST[case])}
    if case == "two_ranks":
        mpiexec = Path(sys.executable).with_name("mpiexec")
        two = (str(mpiexec) if mpiexec.exists() else "mpiexec", "-n", "2", *here)
        return {
            name: measure("ours", "ssd300_step", threads=1, launcher=launcher)
            for name, launcher in (("chainer_det", two), ("one_rank", here))
        }
    arguments, threads = [case], args.threads
    if case == "loader":
        arguments, threads = [case, str(args.bccd.absolute())], 1
    results = {"chainer_det": measure("ours", *arguments, threads=threads, launcher=here)}
    if AGAINST[case] == "torchvision":
        peer = (peer_python(args.peers),)
        tries = [
            measure("pytorch", case, layout, threads=threads, launcher=peer) | {"layout": layout}
            for layout in ("channels_last", "contiguous_format")
        ]
        results["torchvision"] = min(tries, key=lambda result: result["seconds"])
    if case not in NOT_IN_STOCK and not (args.no_stock and "torchvision" in results):
        results["stock"] = measure("stock", *arguments, threads=threads, launcher=here)
    require_same_work(case, list(results.values()))
    return results


def require_same_work(case: str, results: list[Result]) -> None:
    ours, *others = results
    for other in others:
        # torchvision's RPN has one score for each anchor where ChainerCV's has two.
        if not math.isclose(ours.get("parameters", 0), other.get("parameters", 0), rel_tol=1e-4):
            raise SystemExit(f"{case}: the networks differ: {results}")
        if any(abs(a - b) > 1e-6 for a, b in zip(ours.get("scores", ()), other.get("scores", ()))):
            raise SystemExit(f"{case}: the scores differ: {results}")


def print_report(report: Result) -> None:
    for case, results in report["cases"].items():
        print(f"{case}: {report['ratios'][case]:.2f}x {AGAINST[case]}")
        for name, r in results.items():
            line = f"  {name:13} {r['seconds']:9.4f} s"
            if "peak_mb" in r:
                above = r["peak_mb"] - r["imported_mb"]
                line += f"  peak {r['peak_mb']:5.0f} MB, {above:5.0f} MB above imports"
            print(line, r.get("layout", ""))
    print(f"sgemm: {report['sgemm_gflops']:.0f} GFLOP/s on {report['threads']} threads")
    for name, share in report.get("ssd300_share_of_sgemm", {}).items():
        print(f"  {name}'s SSD300 step, counted as direct convolution: {share:.2f}x that rate")
    if run := report.get("whole_run"):
        print(f"trainer outside step, loader and validation: {run['outside_share']:.1%}")
        print(f"peak memory by each tenth of the run, MB: {run['mb_by_tenth']}")


def main() -> None:
    cases = [*AGAINST, "whole_run"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=cases, default=cases, metavar="CASE")
    parser.add_argument("--no-stock", action="store_true", help="skip stock Chainer's slow steps")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--bccd", type=Path, default=HERE.parents[1] / "shared/data/bccd")
    parser.add_argument("--peers", type=Path, default=HERE / ".peers", help="PyTorch's environment")
    parser.add_argument(
        "--other-python", default=sys.executable, help="has the release for predict_process"
    )
    args = parser.parse_args()
    if "loader" in args.only and not args.bccd.is_dir():
        parser.error("the loader case needs --bccd, the BCCD folder of a BCCD_Dataset clone")

    def ours(case: str) -> Result:
        return measure("ours", case, threads=args.threads, launcher=(sys.executable,))

    report: Result = {"threads": args.threads, "sgemm_gflops": ours("sgemm")["gflops"]}
    report["cases"] = {case: run_case(case, args) for case in args.only if case in AGAINST}
    report["ratios"] = {
        case: results[AGAINST[case]]["seconds"] / results["chainer_det"]["seconds"]
        for case, results in report["cases"].items()
    }
    report["ssd300_share_of_sgemm"] = {
        name: SSD300_STEP_GFLOP / result["seconds"] / report["sgemm_gflops"]
        for name, result in report["cases"].get("ssd300_step", {}).items()
    }
    if "whole_run" in args.only:
        report["whole_run"] = ours("whole_run")
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)


if __name__ == "__main__":
    main()
