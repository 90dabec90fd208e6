"""The `burgers-rl` command: it parses and prints."""

import gc
import logging
import signal
import sys
import threading
import time
from collections.abc import Sequence
from types import ModuleType

from burgers_rl.base.errors import UserError
from burgers_rl.cli.parser import build_parser


def _commands() -> ModuleType:
    """Collecting garbage among torch's objects, on import and at exit, takes a fifth of a start."""
    gc.disable()
    try:
        from burgers_rl.cli import commands
    finally:
        gc.freeze()
        gc.enable()
    return commands


def _terminate(number: int, frame: object) -> None:
    """As an exception, so that a write in progress cleans up after itself."""
    raise SystemExit(128 + number)


def main(argv: Sequence[str] | None = None) -> int:
    started = time.monotonic()  # a budget in minutes includes the imports below
    args = build_parser().parse_args(argv)
    args.started = started
    logging.basicConfig(format="burgers-rl: %(message)s")
    in_charge = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, _terminate) if in_charge else None
    try:
        return getattr(_commands(), args.command)(args) or 0
    except (UserError, OSError) as error:
        print(f"burgers-rl: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("burgers-rl: interrupted", file=sys.stderr)
        return 130
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGTERM:
            print("burgers-rl: terminated", file=sys.stderr)
        raise
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)
