"""Whether a step that overflows raises, or returns NaN so that a line search can back off."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_allowed = ContextVar("is_overflow_allowed", default=False)


def is_overflow_allowed() -> bool:
    return _is_allowed.get()


@contextmanager
def allow_overflow() -> Iterator[None]:
    """In the block, the user's code and the central scheme give NaN for a case that overflows."""
    token = _is_allowed.set(True)
    try:
        yield
    finally:
        _is_allowed.reset(token)
