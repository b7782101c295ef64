"""Replaces the agent's process with a new run of the same command.

The process id and the standard streams stay, so no supervisor is needed and none notices: not
systemd, a container's runtime, or the parent of a tethered or supervised agent. Every other file
descriptor is closed, which releases the agent's locks.
"""

import contextlib
import logging
import os
import sys
import threading
from typing import NoReturn

import psutil

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_S = 15.0
"""The process is replaced after this long, even if a thread still blocks its clean shutdown."""


def start_shutdown_timer() -> None:
    timer = threading.Timer(SHUTDOWN_TIMEOUT_S, restart_process)
    timer.daemon = True
    timer.start()


def restart_process() -> NoReturn:
    for child in psutil.Process().children():  # The new run would leave them as zombies.
        with contextlib.suppress(psutil.Error):
            child.kill()
            child.wait(1)
    log.info("restarting, as the gateway asked")
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
