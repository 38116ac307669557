"""A `stop` by the clock. The tests set the time themselves, except on two ranks."""

import math
import time

import numpy as np
import pytest
from chainer.training import Trainer
from hypothesis import given
from hypothesis import strategies as st

from chainer_det import load_config
from chainer_det.builder.resolving import resolve
from chainer_det.runtime.world import Alone
from chainer_det.training.timing.clock import Clock
from tests.support import (
    arrays,
    assert_same_arrays,
    build,
    classifier,
    experiment,
    logged,
    needs_mpi,
    read_log,
    run_tool,
    train,
    write,
)

# The time after each update: a slow start, a pause as for a validation, and a slower second half.
TIMES = np.cumsum([0, 6, *[2] * 15, 9, *[4] * 60]) + 0.25
LIMIT = [
    "stop={type: TimeTrigger, period: 100}",
    "extensions.warmup={type: Warmup, length: [0.2, run], start_factor: 0}",
    "extensions.decay={type: CosineAnnealing}",
]


def rate(share):
    return 0.1 * min(share / 0.2, 1) * (1 + math.cos(math.pi * share)) / 2


def rates(seconds, start, end):
    return pytest.approx(
        [rate(t / seconds if i else 0) for i, t in enumerate(TIMES)][start:end], abs=1.1e-3
    )


@pytest.fixture
def set_times(monkeypatch):
    classifier()
    monkeypatch.setattr(Trainer, "elapsed_time", property(lambda t: TIMES[t.updater.iteration]))


def first_at(seconds):
    return int(np.searchsorted(TIMES, seconds))


@pytest.mark.parametrize("workers", [0, 2])
def test_every_share_of_the_run_follows_the_clock(set_times, workers):
    write("mark.py", "def marker():\n    return lambda example: (example[0] * 0, example[1])\n")
    trainer = build(
        *LIMIT,
        "out=run",
        f"data.workers={workers}",
        "data.augment=[{type: mark.py:marker, until: [0.7, run]}]",
        "parameters.late={match: /out/b, freeze: true, after: [-0.4, run]}",
        "extensions.validation={type: Evaluator, trigger: [0.25, run]}",
    )
    marked, convert = [], trainer.updater.converter
    trainer.updater.converter = lambda batch, device: (
        marked.append(not batch[0][0].any()) or convert(batch, device)
    )
    trainer.get_extension("validation")._converter = convert
    trainer.run()
    end = first_at(100)
    assert trainer.updater.iteration == end and logged("run", "lr") == rates(100, 0, end)
    assert marked == [t < first_at(70) for t in range(end)]
    scored = [e["iteration"] for e in read_log("run") if "validation/main/loss" in e]
    assert scored == [first_at(seconds) for seconds in (25, 50, 75, 100)]
    biases = [
        arrays(f"run/snapshot_iter_{t}")["updater/model:main/predictor/out/b"].tolist()
        for t in range(1, end + 1)
    ]
    assert biases.index(biases[-1]) + 1 == first_at(60)


def test_a_resume_has_the_time_that_is_left(set_times):
    train("run", *LIMIT)
    end = first_at(100)
    train("resumed", *LIMIT, resume="run/snapshot_iter_20")
    assert logged("resumed", "lr") == rates(100, 0, end)
    assert train("run", *LIMIT, resume="latest").updater.iteration == end
    train("run", *LIMIT, "stop.period=200", resume="latest")
    assert logged("run", "lr")[end:] == rates(200, end, first_at(200))


def test_a_run_of_a_fixed_length_can_go_on_by_chainers_own_clock(set_times):
    train("run", *LIMIT[1:])
    train(
        "run",
        *LIMIT,
        "stop={type: chainer.training.triggers.TimeTrigger, period: 50}",
        resume="latest",
    )
    assert logged("run", "lr")[8:] == rates(50, 8, first_at(50))


@given(st.lists(st.floats(0.001, 30), min_size=1, max_size=9))
def test_the_share_keeps_to_the_clock_and_the_past_never_changes(durations):
    clock, elapsed, shares = Clock(sum(durations) * 20.5), 0, [0]
    while len(shares) <= clock.length:
        assert elapsed < clock.seconds
        elapsed += durations[len(shares) % len(durations)]
        clock.tick(len(shares), elapsed)
        shares.append(clock.share_at(len(shares)))
        assert shares[-1] == pytest.approx(min(elapsed / clock.seconds, 1), abs=0.002)
    assert elapsed >= clock.seconds and shares == sorted(shares)
    assert shares == list(map(clock.share_at, range(len(shares))))
    for share in (0.013, 0.317, 0.977):
        assert math.ceil(clock.iteration_at(share)) == np.searchsorted(shares, share)


@needs_mpi
def test_ranks_agree_on_the_rates_and_the_end():
    classifier()
    write(
        "own.py",
        """\
        def Rates(comm):
            def note(trainer):
                trainer._start_at -= 0.01 * comm.rank  # This rank's clock runs ahead.
                with open(f"rates{comm.rank}", "a") as file:
                    print(trainer.updater.get_optimizer("main").lr, file=file)
            return note
        """,
    )
    note = "extensions.note={type: own.py:Rates, comm: $comm, ranks: all}"
    run_tool("train", "exp.yaml", "out=run", *LIMIT, "stop.period=0.5", note, ranks=2)
    assert np.loadtxt("rates0").tolist() == np.loadtxt("rates1").tolist()


def test_a_budget_covers_the_start_and_the_last_validation(set_times, monkeypatch):
    real = time.monotonic
    trainer = build(
        "stop=[2,minute]",
        *LIMIT[1:],
        "out=run",
        "data.test={type: mine.py:Points, n: 22, seed: 2}",
        "extensions.validation={type: Evaluator, trigger: {type: ManualScheduleTrigger, points: 16, unit: iteration}}",
    )
    # The start took 10 s, and the first update 6.25. Scoring 11 examples takes 9 s, so 33 take 27.
    monkeypatch.setattr(time, "monotonic", lambda: real() + 16.25)
    trainer.run()
    assert trainer.updater.iteration == first_at(120 - 10 - 27)
    assert logged("run", "lr")[-1] < 1e-3 and "test/main/loss" in read_log("run")[-1]


def test_a_budget_run_repeats_exactly_from_its_saved_config():
    classifier()
    last = train(
        "run", "stop=[0.01,minute]", *LIMIT[1:], "extensions.snapshot=null"
    ).updater.iteration
    train("again", config="run/config.yaml")
    assert last > 2 and logged("again", "lr") == logged("run", "lr")
    assert_same_arrays(arrays("again/model.npz"), arrays("run/model.npz"))
    assert "pace" not in load_config("run", ["seed=1"])


@pytest.mark.parametrize(("n_valid", "period"), [(3, 250), (1200, 2000)])
def test_auto_validation_comes_early_and_stays_cheap(n_valid, period):
    experiment("anchor_free")
    settings = ["stop=[2000,iteration]", f"data.valid.length={n_valid}", "model.window=null"]
    config = load_config("exp.yaml", [*settings, "extensions.validation.trigger=auto"])
    trigger = resolve(config, Alone()).config["extensions"]["validation"]["trigger"]
    assert (trigger["first"], trigger["period"]) == (200, period)
