"""The CLI commands. Heavy libraries are imported inside functions to keep `--help` fast."""
