"""Peers may differ in `VERSION`, but must have the same `PROTOCOL`."""

VERSION = "0.2.0.dev0"
PROTOCOL = 1
