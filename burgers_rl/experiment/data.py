"""The cases that a run trains and validates on."""

import hashlib
from collections.abc import Mapping

import numpy as np

from burgers_rl.base.errors import UserError
from burgers_rl.base.streams import Stream, generator
from burgers_rl.experiment.config import Config
from burgers_rl.rollouts.recording import Recording
from burgers_rl.task import Cases, sets
from burgers_rl.task.scales import Scales


class RunData:
    """Fresh cases from the sampler, or a file's cases outside its validation and test ranges."""

    def __init__(self, config: Config, strict: bool = True) -> None:
        """`strict` is `Cases.load`'s; a run that has begun has already accepted its data."""
        self.task, run = config.task, config.run
        self.training: Cases | None = None
        self.inputs: dict[str, str] = {}  # hashes that must not change between starts
        self._recorded = np.zeros(0, np.int64)
        self._test = lambda: sets.builtin(self.task, run.test_range)
        if run.data_path is None:
            self.validation = sets.builtin(self.task, run.val_range)
            return
        if made_for := sets.task_of(run.data_path):
            self.task.require_same(made_for, run.data_path, "train on its own task")
        cases = sets.load(run.data_path, self.task, strict)
        self.inputs["data"] = sets.FIXED_NAME if sets.is_builtin(run.data_path) else hashed(cases)
        held_out = [run.val_range, run.test_range]
        try:
            self.validation, test = (cases[span] for span in held_out)
        except UserError as error:
            raise UserError(f"{run.data_path}: {error}; set val_range and test_range") from None
        self._test = lambda: cases[run.test_range]
        if run.fresh_cases:
            return
        if sets.is_builtin(run.data_path):
            test = Cases.join([test, cases[sets.TEST_RANGE]])
        pool = cases[run.train_range] if run.train_range else cases
        # By content, so that a copy of a held-out case elsewhere in the file stays out too.
        banned = np.concatenate([self.validation.fingerprints(), test.fingerprints()])
        allowed = np.flatnonzero(~np.isin(pool.fingerprints(), banned))
        if run.train_range in held_out:
            self.training = pool
        elif len(allowed):
            self.training = pool[allowed]
        elif run.train_range:
            raise UserError(f"train_range of {run.data_path} has only copies of held-out cases")
        else:  # no other case is left; scores say which cases were trained on
            self.training = self.validation

    def adopt(self, recording: Recording) -> None:
        """Count a recording's episodes as training data. None may be a held-out case."""
        trained = self.seen()["trained"]  # an in-sample run holds none of these out
        self.inputs["recording"] = digest(recording.observations.numpy(), recording.actions.numpy())
        self._recorded = recording.fingerprints
        for role, cases in (("validation", self.validation), ("test", self._test())):
            if (cases.among(recording.fingerprints) & ~cases.among(trained)).any():
                raise UserError(f"the recording holds {role} cases; record other ones")

    def draw(self, count: int, rng: np.random.Generator) -> Cases:
        if self.training is None:
            return Cases.draw(self.task, count, rng)
        size = len(self.training)
        return self.training[rng.choice(size, count, replace=count > size)]

    def scales(self) -> Scales:
        """From training cases, the same ones for every seed."""
        count = min(256, max(8, 2**15 // self.task.domain.size))
        return Scales.of(self.draw(count, generator(Stream.SCALES)))

    def seen(self) -> dict[str, np.ndarray]:
        trained = self._recorded
        if self.training is not None:
            trained = np.concatenate([trained, self.training.marks()])
        return {"validated": self.validation.marks(), "trained": trained}


def united(*seen: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The marks of several runs' seen cases, by role."""
    roles = dict.fromkeys(role for marks in seen for role in marks)
    return {role: np.unique(np.concatenate([x[role] for x in seen if role in x])) for role in roles}


def hashed(cases: Cases) -> str:
    """What a run knows its data by."""
    return digest(cases.initial, cases.goal, *[x for x in [cases.viscosity] if x is not None])


def digest(*arrays: np.ndarray) -> str:
    total = hashlib.sha256()
    for array in arrays:
        total.update(np.ascontiguousarray(array).data)
    return total.hexdigest()
