"""The HTTP API and the web console, which run in the `serve` process."""
