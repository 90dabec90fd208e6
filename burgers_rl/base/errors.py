"""Errors that the command line prints as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A setting, file or argument that cannot be used. The message names the cause."""


class NonFiniteError(UserError):
    """A NaN or an infinity in an action, a state or a loss."""


class BusyError(UserError):
    """A run folder that another trainer holds."""


def unknown(what: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not in `known`, with the likely intended one."""
    names = sorted(known)
    close = difflib.get_close_matches(name.lower(), names, n=1)
    hint = f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(names)}"
    return UserError(f"unknown {what} '{name}'; {hint}")
