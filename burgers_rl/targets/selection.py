"""Which task and which cases a command works on."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError
from burgers_rl.base.files import PathLike
from burgers_rl.base.settings import differences, parse_range, pick
from burgers_rl.experiment.config import ConfigLike, Given, given_keys, refuse_sampling, task_part
from burgers_rl.experiment.data import hashed
from burgers_rl.experiment.process import find_device
from burgers_rl.rollouts import Controller
from burgers_rl.rollouts.references import GroundTruth
from burgers_rl.targets.lookup import Target
from burgers_rl.targets.naming import expand
from burgers_rl.task import Cases, Task, casefile, sets
from burgers_rl.task.cases import make_missing_force_error

log = logging.getLogger("burgers_rl")


@dataclass(frozen=True)
class Selection:
    """The options that `evaluate`, `render`, `compare` and `record` share."""

    config: ConfigLike = None  # a TOML file, its keys as a mapping, or a Task
    overrides: Mapping[str, Any] = field(default_factory=dict)  # like --set
    data: PathLike | Cases | None = None
    range: Any = None  # a range, or "A:B"
    transfer: bool = False
    checkpoint: str = "best"
    device: str = "cpu"
    task: Task | str | None = None
    trust: Any = ()  # modules from which runs and files may load code

    @property
    def given(self) -> Given:
        named = {} if self.task is None else {"task": self.task}
        if named and "task" in self.overrides:
            raise UserError("the task is given twice, as an option and as a key")
        return given_keys(self.config, named | dict(self.overrides))

    def trusting(self) -> AbstractContextManager[None]:
        return plugins.trusting(self.trust, self.given)

    def chosen_task(self, targets: Sequence[Target] = ()) -> Task:
        """The named task or the config's, else the data's, else the targets', with keys on top."""
        with self.trusting():
            keys, data = task_part(self.given), self.data
            trained = [(target, task) for target in targets if (task := target.task)]
            if self.config is not None:  # a config describes the whole task
                keys.setdefault("task", "")
            usual = trained[0][1] if trained and "task" not in keys else None
            if isinstance(data, Cases):
                task = data.task.changed(keys)
            elif usual and data and not keys and self._is_own(trained[0][0], usual):
                task = usual
            else:
                task = sets.task_for(data, keys, usual)
                if usual and not sets.task_of(data):
                    for other, _ in trained[1:]:
                        other.require_task(
                            usual, "choose one with --task or --config, and --transfer"
                        )
            for target in () if self.transfer else targets:
                target.for_task(task).require_task(task, "pass --transfer to use it all the same")
            return task.changed(plugins.vouched(task.given))

    def _is_own(self, target: Target, task: Task) -> bool:
        """Whether the data is what `target` trained on, and so was accepted under its task."""
        if isinstance(self.data, Cases) or self.data is None or sets.is_builtin(self.data):
            return False
        try:
            # The hash leaves out a file's task keys, so another file must not contradict `task`.
            trained_on = target.folder.config().get("data_path") if target.folder else None
            if str(Path(self.data).resolve()) != trained_on:
                file_keys = casefile.read_task_keys(self.data)
                casefile.apply_task_keys(file_keys, task, fixed=file_keys)
            return target.data_hash == hashed(Cases.load(self.data, task, strict=False))
        except UserError:  # such as another grid; loading it in earnest will say
            return False

    def following(self, targets: Sequence[Target]) -> Self:
        """With what the user left out taken from the runs: their data, and their test range."""
        runs = [target for target in targets if target.test_range and not target.shipped]
        if not runs:
            return self
        first, chosen = runs[0], self
        if self.data is None:
            if other := next((run for run in runs if run.data_hash != first.data_hash), None):
                raise UserError(
                    f"{first.name} and {other.name} trained on different data; choose the cases "
                    "with --data (for the standard ones, --data fixed-set --range 0:100)"
                )
            chosen = replace(self, data=first.data_path())
            with self.trusting():
                if chosen.data and not chosen._is_own(first, first.task or Task()):
                    raise UserError(
                        f"{chosen.data} is no longer the data that {first.name} trained on; "
                        "give the cases with --data"
                    )
        elif first.folder or not self._is_own(first, first.task or Task()):
            return self  # all of the data; a run's row says how much of it the run has seen
        if self.range is not None:
            return chosen
        if other := next((run for run in runs if run.test_range != first.test_range), None):
            raise UserError(f"{first.name} and {other.name} have other test ranges; give --range")
        return replace(chosen, range=first.test_range)

    def cases(self, task: Task, targets: Sequence[Target] = ()) -> Cases:
        which = None if self.range is None else parse_range(self.range)
        data = self.data
        if isinstance(data, Cases):
            cases, made_for = data.under(task), data.task
        elif data is None or sets.is_builtin(data):
            whole = range(sets.FIXED_COUNT) if data else sets.TEST_RANGE
            return sets.builtin(task, which or whole)
        else:
            strict = not any(t.data_hash and self._is_own(t, task) for t in targets)
            cases, made_for = Cases.load(data, task, strict=strict), sets.task_of(data) or task
        if self.task is None:
            own = data.task if isinstance(data, Cases) else sets.task_of(data)
            usual = own or next((target.task for target in targets if target.task), None) or Task()
            refuse_sampling(self.given, task, usual)
        if made_for != task:
            changed = differences(made_for.to_dict(), task.to_dict())
            log.warning("the data was made for another task, %s: no cost ratio", changed)
        return cases[which] if which else cases

    def targets(self, names: Sequence[Any]) -> list[Target]:
        if not names:
            raise UserError("give at least one target")
        targets = [target for name in names for target in expand(name, self.checkpoint)]
        if self.checkpoint != "best" and not any(target.folder for target in targets):
            raise UserError("checkpoint has no effect here: none of the targets is a run folder")
        for key, name in pick(self.overrides, ["algo", "network", "teacher"]).items():
            stored = [target.policy["config"].get(key) for target in targets if target.policy]
            if (callable(name) or plugins.is_plugin(name)) and plugins.name_of(name) not in stored:
                raise UserError(
                    f"{key} only vouches for a run's code here, and no run has this one"
                )
        return targets

    def prepare(self, names: Sequence[Any]) -> tuple[list[tuple[Target, Controller]], Cases]:
        """Look everything up, so that any mistake shows before the slow work starts."""
        targets = self.targets(names)
        selection = self.following(targets)
        cases = selection.cases(selection.chosen_task(targets), targets)
        return self.build(targets, cases), cases

    def build(self, targets: Sequence[Target], cases: Cases) -> list[tuple[Target, Controller]]:
        device, task = find_device(self.device), cases.task
        with self.trusting():
            targets = [target.for_task(task) for target in targets]
            built = [(target, target.build(task, device)) for target in targets]
        if cases.force is None and any(isinstance(c, GroundTruth) for _, c in built):
            raise make_missing_force_error(task)
        return built
