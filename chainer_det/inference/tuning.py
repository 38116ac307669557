"""An Optuna study over config keys. Rank 0 holds the study; every rank trains each trial."""

import functools
import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chainer

from chainer_det.build import build_trainer, build_world
from chainer_det.config.paths import expand
from chainer_det.config.tree import plain
from chainer_det.config.yaml_text import dump
from chainer_det.errors import RunError, UserError, import_extra, suggest
from chainer_det.files import write_text
from chainer_det.runtime.world import on_main
from chainer_det.schema import load_config
from chainer_det.training.log_report import find_log
from chainer_det.training.run_folder import RunFolder
from chainer_det.training.search import Search
from chainer_det.training.triggers import Record

BEST_CONFIG = "best.yaml"

logger = logging.getLogger(__name__)


def tune(path: str, overrides: Sequence[str]) -> int:
    """Runs the trials that are missing. Returns the signal that interrupted them, or 0."""
    config = load_config(path, overrides)
    if not config.get("tune"):
        raise UserError(
            f"{config.place}: say what to search, as in "
            "`tune: {space: {optimizer.lr: {low: 1e-4, high: 1e-2, log: true}}}`"
        )
    search, comm = Search(**config["tune"]), build_world(config)["comm"]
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
            if comm.rank == 0:
                trainer.extend(
                    functools.partial(study.watch),
                    "_tune",
                    priority=chainer.training.PRIORITY_WRITER - 40,
                )
            failure = _train(trainer)
            if trainer.stop_trigger.signal and not trainer.stop_trigger.is_finished(trainer):
                return trainer.stop_trigger.signal
            on_main(comm, lambda t=trainer, f=failure: study.finish_trial(t, f))  # type: ignore[misc]
        on_main(comm, lambda: study.write_best(path, overrides))
    finally:
        study.folder.release()
    return 0


def _train(trainer: Any) -> str | None:
    """A divergence costs only its trial. All ranks meet it together."""
    try:
        trainer.run(show_loop_exception_msg=False)
    except RunError as error:
        if "is not finite" not in str(error):
            raise
        return str(error).splitlines()[0]
    return None


def _as_yaml(value: Any) -> str:
    return json.dumps(plain(value), ensure_ascii=False)


class _Study:
    def __init__(self, folder: Path, search: Search, seed: int) -> None:
        self._optuna = import_extra("optuna", "tune")
        self.folder, self._search, self._seed = RunFolder(folder), search, seed
        self._record = Record(search.monitor, search.mode)
        self._study: Any = None
        self._trial: Any = None

    def open(self) -> None:
        optuna = self._optuna
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.folder.lock()
        pruner = optuna.pruners.MedianPruner(self._search.startup_trials)
        self._study = optuna.create_study(
            storage=f"sqlite:///{self.folder.path.absolute() / 'study.db'}",
            study_name="tune",
            direction="maximize" if self._record.rises else "minimize",
            pruner=pruner if self._search.prune else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        aim = f"{self._search.monitor} {'up' if self._record.rises else 'down'}"
        if self._study.user_attrs.get("aim", aim) != aim:
            raise UserError(
                f"{self.folder.path} holds a study of another `monitor`; set another `out`"
            )
        self._study.set_user_attr("aim", aim)

    def next_trial(self) -> tuple[int, list[str]] | None:
        """One that was interrupted goes on first."""
        trials, optuna = self._study.trials, self._optuna
        unfinished = [trial for trial in trials if not trial.state.is_finished()]
        if not unfinished and len(trials) >= self._search.trials:
            return None
        number = unfinished[0].number if unfinished else len(trials)
        # Seeded by the trial, so that a resumed study does not draw its first values again.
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

    def watch(self, trainer: Any) -> None:
        value = self._record.read(trainer.observation)
        if value is not None and not trainer.stop_trigger.is_finished(trainer):
            self._trial.report(value, trainer.updater.iteration)
            trainer.stop_trigger.asked = self._trial.should_prune()

    def finish_trial(self, trainer: Any, failure: str | None) -> None:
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
        settings = [f"{key}={value}" for key, value in best.params.items()]
        tree = plain(load_config(path, [*overrides, *settings]))
        target = self.folder.path / BEST_CONFIG
        write_text(target, dump({k: v for k, v in tree.items() if k not in ("tune", "out")}))
        logger.info(
            f"Best: trial {best.number}, {self._search.monitor} = {best.value:.4g}, with "
            f"{' '.join(settings)}\n"
            f"  config: {target}\n  run: {self.folder.path}/trial_{best.number}"
        )

    def _suggest(self, key: str, values: Any) -> Any:
        if isinstance(values, list):
            return self._trial.suggest_categorical(key, list(map(_as_yaml, values)))
        low, high, log, step = (values.get(name) for name in ("low", "high", "log", "step"))
        if all(isinstance(number, int) for number in (low, high, step or 1)):
            return self._trial.suggest_int(key, low, high, log=log, step=step or 1)
        return self._trial.suggest_float(key, low, high, log=log, step=step)
