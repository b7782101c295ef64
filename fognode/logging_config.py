"""Structured logging: one JSON object per line, including the fields passed as `extra`."""

import logging

from pythonjsonlogger.json import JsonFormatter

_PROJECT_LOGGERS = ("fogward", "orchestrator", "fognode")


def configure_logging(handler: logging.Handler) -> None:
    """Send Fogward's records from level INFO, and libraries' from WARNING, to `handler`."""
    field_names = {"levelname": "level", "name": "logger"}
    handler.setFormatter(
        JsonFormatter([*field_names, "message"], rename_fields=field_names, timestamp="time")
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for name in _PROJECT_LOGGERS:
        logging.getLogger(name).setLevel(logging.INFO)
