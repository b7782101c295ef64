"""Exits the process when its parent ends for any reason, and so closes its standard input."""

import os
import threading


def exit_when_stdin_closes() -> None:
    def watch_stdin() -> None:
        while os.read(0, 4096):
            pass
        os._exit(0)

    threading.Thread(target=watch_stdin, name="parent-watchdog", daemon=True).start()
