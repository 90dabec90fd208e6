"""What the imitation learners imitate: a recording, or episodes that a teacher plays for them."""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burgers_rl.learners.base import Learner
from burgers_rl.learners.store import EpisodeStore
from burgers_rl.rollouts import Controller
from burgers_rl.rollouts.recording import Recording

LESSON_VALUES = 2**12  # cells, over all episodes that a teacher plays at once: some seconds
# A teacher too slow for a budget in minutes stops here, or no time would be left to learn.
STOP_REMAINING = 0.7


class _Corrected(Controller):
    """The student drives, and the teacher says at each state what it would have done."""

    def __init__(self, student: Controller, teacher: Controller) -> None:
        super().__init__(student.task)
        self.student, self.teacher = student, teacher
        self.labels: list[Tensor] = []

    def reset(self) -> None:
        self.student.reset()
        self.teacher.reset()

    def act(self, obs: Tensor) -> Tensor:
        self.labels.append(self.teacher.act(obs).flatten(1))
        return self.student.act(obs)


class Demonstrations(EpisodeStore):
    def __init__(self, learner: Learner, count: int) -> None:
        self.learner, self.teacher = learner, learner.setup.teacher
        self.seconds = 0.0
        if isinstance(recorded := self.teacher, Recording):
            super().__init__(learner.task, len(recorded.rewards), learner.device)
            self.add(recorded.observations, recorded.actions, recorded.rewards)
            self.seconds = recorded.seconds
        else:
            super().__init__(learner.task, count, learner.device)

    def idle_keys(self) -> dict[str, str]:
        recorded = isinstance(self.teacher, Recording)
        return {"demonstrations": "with a recording, which is used whole"} if recorded else {}

    @torch.no_grad()
    def top_up(self, remaining: float, rng: np.random.Generator, dagger: bool = False) -> None:
        teacher, learner = self.teacher, self.learner
        if dagger:
            is_due = self.is_due(remaining)
        else:  # twice as fast, so that a quick teacher is done after a quarter of the budget
            is_due = not len(self) or (
                remaining > STOP_REMAINING and self.is_due(2 * remaining - 1)
            )
        if not isinstance(teacher, Controller) or not is_due:
            return
        started = time.perf_counter()
        count = min(max(1, LESSON_VALUES // self.task.domain.size), self.capacity - len(self))
        corrected = _Corrected(learner.actor, teacher) if dagger and len(self) else None
        run = learner.play(learner.setup.draw(count, rng), corrected or teacher, rng)
        actions = torch.stack(corrected.labels, 1) if corrected else run.actions
        self.add(run.observations, actions, run.rewards)
        self.seconds += time.perf_counter() - started

    def state_dict(self) -> dict[str, Any]:
        """A recording is read again on resume, so only a teacher's episodes are saved."""
        if isinstance(self.teacher, Recording):
            return {}
        return super().state_dict() | {"seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            super().load_state_dict(state)
            self.seconds = state["seconds"]
