"""The document model, HTML renderer and console output that every report shares.

Each module imports its own library, so that `document`, `console` and `progress` work in the base
install, `html` needs Jinja (the extra `serve`), and only `plots` needs matplotlib (`cloud`).
"""
