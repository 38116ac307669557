"""Runs an Optuna study over config keys. Rank 0 holds the study, and all ranks train each trial."""

import contextlib
import functools
import json
import logging
import math
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import chainer
from chainer.training import Trainer

from chainer_det.builder.context import Context
from chainer_det.builder.trainer import build_trainer
from chainer_det.config.paths import expand
from chainer_det.config.tree import plain
from chainer_det.config.yaml_text import dump
from chainer_det.errors import Diverged, RunError, UserError, import_extra, suggest
from chainer_det.outputs import Outputs
from chainer_det.runs.folder import RunFolder
from chainer_det.runtime.world import all_gather, from_main, on_main
from chainer_det.schema import Search, load_config
from chainer_det.training.access import extensions_of
from chainer_det.training.reporting.log_report import find_log
from chainer_det.training.snapshots.saving import Saving
from chainer_det.training.timing.triggers import BestValue

if TYPE_CHECKING:
    import optuna

BEST_CONFIG = "best.yaml"

logger = logging.getLogger(__name__)


def tune(path: str, overrides: Sequence[str]) -> int:
    """Run the trials that are missing. Return the signal that interrupted them, or 0."""
    config = load_config(path, overrides)
    if not config.get("tune"):
        raise UserError(
            f"{config.place}: say what to search, as in "
            "`tune: {space: {optimizer.lr: {low: 1e-4, high: 1e-2, log: true}}}`"
        )
    search, comm = Search(**config["tune"]), Context.for_config(config).comm
    for key, values in config["tune"]["space"].items():
        if not values or (isinstance(values, dict) and values["low"] >= values["high"]):
            raise UserError(
                f"{config.where('tune', 'space', key)}: there is nothing to choose from"
            )
        for value in [values["low"], values["high"]] if isinstance(values, dict) else values:
            load_config(path, [*overrides, f"{key}={_as_yaml(value)}"])
    folder = Path(expand(config.get("out") or f"runs/{config.name}_tune"))
    study = _Study(folder, search, config["seed"])
    on_main(comm, study.open)
    try:
        while trial := on_main(comm, study.next_trial):
            number, settings = trial
            logger.info(f"Trial {number}: {' '.join(settings)}")
            trial_config = load_config(path, [*overrides, *settings, "tune=null"])
            trial_config["out"] = str(folder / f"trial_{number}")
            trainer = build_trainer(trial_config, "latest")
            stop = trainer.stop_trigger
            with stop.request.listening():
                if comm.rank == 0:
                    study.follow(trainer)
                try:
                    trainer.run(show_loop_exception_msg=False)
                except Diverged as error:  # All ranks meet it together. It costs only its trial.
                    study.divergence = study.divergence or error
                if from_main(comm, bool(study.divergence)) or stop.is_finished(trainer):
                    on_main(comm, functools.partial(study.finish_trial, trainer))
            if signal := max(all_gather(comm, stop.request.signal)):
                return signal
        on_main(comm, lambda: study.write_best(path, overrides))
    finally:
        study.folder.release()
    return 0


def _settings_of(trial: "optuna.trial.FrozenTrial") -> list[str]:
    return [f"{key}={value}" for key, value in trial.params.items()]


def _as_yaml(value: object) -> str:
    return json.dumps(plain(value), ensure_ascii=False)


class _Study:
    _study: "optuna.Study"
    _trial: "optuna.Trial"

    def __init__(self, folder: Path, search: Search, seed: int) -> None:
        self._optuna = import_extra("optuna", "tune")
        self.folder, self._search, self._seed = RunFolder(folder), search, seed
        self._best = BestValue(search.monitor, search.mode)
        self.divergence: Diverged | None = None

    def open(self) -> None:
        optuna = self._optuna
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.folder.lock()
        pruner = optuna.pruners.MedianPruner(self._search.startup_trials)
        self._study = optuna.create_study(
            storage=self._storage(),
            study_name="tune",
            direction="maximize" if self._best.rises else "minimize",
            pruner=pruner if self._search.prune else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        aim = f"{self._search.monitor} {'up' if self._best.rises else 'down'}"
        if self._study.user_attrs.get("aim", aim) != aim:
            raise UserError(
                f"{self.folder.path} holds a study of another `monitor`; set another `out`"
            )
        self._study.set_user_attr("aim", aim)

    def _storage(self) -> "optuna.storages.RDBStorage":
        path = self.folder.path.absolute() / "study.db"
        try:
            with contextlib.closing(sqlite3.connect(path)) as database:
                tables = database.execute("SELECT name FROM sqlite_master").fetchall()
        except sqlite3.DatabaseError as error:
            raise UserError(
                f"out: {path} cannot hold a study ({error}); set another `out`"
            ) from error
        if tables and ("studies",) not in tables:
            raise UserError(f"out: {path} is another program's database; set another `out`")
        # The path stays out of the URL, where `%`, `?` and `{` have meanings of their own.
        connect = functools.partial(sqlite3.connect, path)
        return self._optuna.storages.RDBStorage("sqlite://", {"creator": connect})

    def next_trial(self) -> tuple[int, list[str]] | None:
        """Return the next trial's number and overrides. An interrupted trial goes on first."""
        trials, optuna = self._study.trials, self._optuna
        unfinished = [trial for trial in trials if not trial.state.is_finished()]
        if not unfinished and len(trials) >= self._search.trials:
            return None
        self.divergence = None
        number = unfinished[0].number if unfinished else len(trials)
        # The seed depends on the trial, or a resumed study would draw the same values again.
        self._study.sampler = optuna.samplers.TPESampler(seed=(self._seed * 1009 + number) % 2**32)
        self._trial = (
            optuna.Trial(self._study, unfinished[0]._trial_id) if unfinished else self._study.ask()
        )
        try:
            return number, [
                f"{key}={self._suggest(key, v)}" for key, v in self._search.space.items()
            ]
        except ValueError as error:
            raise UserError(f"tune.space: {error} Set another `out` for a new study.") from error

    def follow(self, trainer: Trainer) -> None:
        """Report the trial's scores, and end it on all ranks if rank 0 finds diverged weights."""

        def end_trial(error: Diverged) -> None:
            self.divergence, trainer.stop_trigger.asked = self.divergence or error, True

        for extension in extensions_of(trainer, Saving):  # type: ignore[type-abstract]
            extension.on_divergence = end_trial
        priority = chainer.training.PRIORITY_WRITER - 40
        # Chainer sets attributes on an extension, which a bound method does not take.
        trainer.extend(functools.partial(self.watch), "_tune", priority=priority)

    def watch(self, trainer: Trainer) -> None:
        value = self._best.read(trainer.observation)
        if value is not None and not trainer.stop_trigger.is_finished(trainer):
            self._trial.report(value, trainer.updater.iteration)
            trainer.stop_trigger.asked |= self._trial.should_prune()

    def finish_trial(self, trainer: Trainer) -> None:
        failure = str(self.divergence).splitlines()[0] if self.divergence else None
        states, monitor = self._optuna.trial.TrialState, self._search.monitor
        if failure or trainer.stop_trigger.asked:
            self._study.tell(self._trial, state=states.FAIL if failure else states.PRUNED)
            logger.info(
                f"Trial {self._trial.number} {f'failed: {failure}' if failure else 'was pruned.'}"
            )
            return
        last = json.loads(Path(trainer.out, find_log(trainer).filename).read_text("utf-8"))[-1]
        if monitor not in last:
            raise UserError(f"tune.monitor: {monitor} is not logged{suggest(monitor, last)}")
        self._study.tell(self._trial, math.nan if last[monitor] is None else last[monitor])
        logger.info(f"Trial {self._trial.number} ended with {monitor} = {last[monitor]}.")

    def write_best(self, path: str, overrides: Sequence[str]) -> None:
        try:
            best = self._study.best_trial
        except ValueError:
            raise RunError("no trial finished; narrow tune.space, or add tune.trials") from None

        tree = plain(load_config(path, [*overrides, *_settings_of(best)]))
        config = dump({k: v for k, v in tree.items() if k not in ("tune", "out")})
        outputs = Outputs("tune")
        target = outputs.claim_free_name(self.folder.path / BEST_CONFIG)
        outputs.warn_of_avoided()
        outputs.write(target, config.encode())
        logger.info(
            f"Best: trial {best.number}, {self._search.monitor} = {best.value:.4g}, with "
            f"{' '.join(_settings_of(best))}\n"
            f"  config: {target}\n  run: {self.folder.path}/trial_{best.number}"
        )

    def _suggest(self, key: str, values: Any) -> str | float:
        if isinstance(values, list):
            return self._trial.suggest_categorical(key, list(map(_as_yaml, values)))
        low, high, log, step = (values.get(name) for name in ("low", "high", "log", "step"))
        if all(isinstance(number, int) for number in (low, high, step or 1)):
            return self._trial.suggest_int(key, low, high, log=log, step=step or 1)
        return self._trial.suggest_float(key, low, high, log=log, step=step)
