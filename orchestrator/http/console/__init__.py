"""The web console: server-rendered pages that a script refreshes, and forms for the HTTP API."""
