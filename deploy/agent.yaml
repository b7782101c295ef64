# The receivers of the alarms that an agent raises from its own sources. docs/alerts.md has the keys.
notify:
  webhook: {url_env: FOGWARD_WEBHOOK_URL}
