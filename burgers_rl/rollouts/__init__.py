"""Controllers, and running them on cases."""

from burgers_rl.rollouts.controller import Controller, as_controller
from burgers_rl.rollouts.episode import Episode
from burgers_rl.rollouts.trajectories import Trajectories, batches, play, rollout

__all__ = ["Controller", "Episode", "Trajectories", "as_controller", "batches", "play", "rollout"]
