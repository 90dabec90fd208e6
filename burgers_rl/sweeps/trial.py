"""One trial of a sweep, in a process of its own. A local thread or a Ray task starts it."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from burgers_rl.base.errors import BusyError, UserError

ATTEMPTS = 3  # for a trial whose process is killed
LOCK_WAIT = 30  # seconds: an orphan of an earlier sweep may still be saving
_BEAT = b"\0"
Jobs = dict[str, tuple[str, dict[str, Any], str]]  # name -> the arguments of `run_trial`


def run_trial(folder: str, config: dict[str, Any], cwd: str) -> str | None:
    """Train until the budget is used, and return what went wrong, if anything."""
    command = [sys.executable, "-m", __name__, folder]
    for _ in range(ATTEMPTS):
        done = subprocess.run(
            command, input=json.dumps(config).encode(), stderr=subprocess.PIPE, cwd=cwd
        )
        status, errors = done.returncode, done.stderr.replace(_BEAT, b"").decode(errors="replace")
        if status == 0:
            return None
        if 0 < status < 128:
            return errors.strip().rpartition("\n")[2] or f"exit status {status}"
    return f"its process was killed {ATTEMPTS} times"


def _stop_with_parent() -> None:
    """The parent reads our stderr for as long as it lives, so a write fails once it is gone.

    Waiting on stdin would be simpler, but on Windows that deadlocks with loading torch's DLLs.
    """
    with suppress(OSError):
        while os.write(sys.stderr.fileno(), _BEAT):
            time.sleep(0.2)
    signal.raise_signal(signal.SIGTERM)


def _main(folder: str) -> None:
    started, config = time.monotonic(), json.loads(input())
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    from burgers_rl.api.training import train

    deadline = started + LOCK_WAIT
    while True:
        try:
            train(folder, config, progress=False, started=started)
        except UserError as error:
            if not isinstance(error, BusyError) or time.monotonic() > deadline:
                sys.exit(" ".join(str(error).split()))
            time.sleep(1)
            started = time.monotonic()
        except KeyboardInterrupt:
            sys.exit("interrupted")
        else:
            return


if __name__ == "__main__":
    _main(sys.argv[1])
