"""Classical controllers, which use the solver and need no training."""

from burgers_rl.controllers.lqr import Lqr
from burgers_rl.controllers.mpc import Mpc
from burgers_rl.controllers.nudging import Nudging
from burgers_rl.controllers.optimal import Optimal, solve

__all__ = ["Lqr", "Mpc", "Nudging", "Optimal", "solve"]
