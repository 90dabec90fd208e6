"""What a picture of one case shows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from burgers_rl.rollouts import Trajectories, rollout
from burgers_rl.rollouts.references import GroundTruth, Zero
from burgers_rl.task import Cases
from burgers_rl.task.probes import Probes


def costing(name: str, cost: float) -> str:
    """A track's title."""
    return f"{name}: cost {cost:{',.0f' if 1e3 <= abs(cost) < 1e9 else '.4g'}}"


@dataclass(frozen=True, eq=False)
class Track:
    """One case under one controller, possibly unfinished."""

    title: str
    states: np.ndarray  # (steps + 1, *field_shape)
    forces: np.ndarray  # (steps, *field_shape); without a force, the actions
    boundary_values: np.ndarray | None = None  # (steps, sides, components), if they vary

    @classmethod
    def of(cls, name: str, run: Trajectories, case: int = 0) -> Self:
        title = costing(name, run.cost[case].item()) if name else ""
        tensors = run.states, run.forces, run.boundary_values
        return cls(title, *(x[case].cpu().numpy() for x in tensors if x is not None))

    def has_same_forces(self, other: "Track") -> bool:
        """Up to round-off, which depends on the batch that a case ran in."""
        if other.forces.shape != self.forces.shape:
            return False
        return bool(np.abs(other.forces - self.forces).max() <= 1e-4 * np.abs(self.forces).max())

    def force_at(self, frame: int) -> np.ndarray:
        """The force that led to this frame."""
        return self.forces[frame - 1] if frame else np.zeros(self.forces.shape[1:])


class Scene:
    """A single case with its controlled tracks and the references beside them."""

    def __init__(self, case: Cases, tracks: list[Track]) -> None:
        self.task, self.tracks = case.task, tracks
        self.initial, self.goal = case.initial[0], case.goal[0]
        sensing = self.task.sensing
        self.probes = sensing.positions if isinstance(sensing, Probes) else None
        references = {"uncontrolled": Track.of("", rollout(self.task, case, Zero))}
        if case.force is not None:
            references["ground truth"] = Track.of("", rollout(self.task, case, GroundTruth))
        # A reference that is also a track, under any label, is drawn only as that track.
        self.references = {
            name: reference
            for name, reference in references.items()
            if not any(map(reference.has_same_forces, tracks))
        }

    def get_boundary_values(self, track: Track, frame: int) -> np.ndarray:
        """(sides, components): those that led to this frame."""
        if track.boundary_values is None or not frame:
            return self.task.boundaries.nominal.array
        return np.asarray(track.boundary_values[frame - 1])

    def all_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Every state and every force that will be drawn, to fix the axes by."""
        tracks = [*self.tracks, *self.references.values()]
        states = np.concatenate([self.goal[None], *(track.states for track in tracks)])
        return states, np.concatenate([track.forces for track in tracks])
