# Critical alerts page through PagerDuty, and every alert is posted to Slack. Each of the two files
# in /etc/prometheus/secrets holds one secret, and must be readable by Alertmanager's user.
global:
  pagerduty_url: https://events.pagerduty.com/v2/enqueue

route:
  receiver: chat
  group_by: [alertname, instance, machine]
  group_wait: 10s
  group_interval: 1m
  repeat_interval: 4h
  routes:
    - {receiver: pager, matchers: [severity="critical"], continue: true}
    - {receiver: chat}

receivers:
  - name: pager
    pagerduty_configs:
      - routing_key_file: /etc/prometheus/secrets/pagerduty-routing-key
        severity: critical
        description: '{{ range .Alerts.Firing }}{{ .Annotations.summary }}. {{ end }}'

  - name: chat
    slack_configs:
      - api_url_file: /etc/prometheus/secrets/slack-url
        send_resolved: true
        title: '{{ .CommonLabels.alertname }} is {{ .Status }}'
        fallback: '{{ .CommonLabels.alertname }} is {{ .Status }}'
        # Slack parses an unescaped <...> in a machine's name as a link or a mention.
        text: |-
          {{ range .Alerts }}{{ .Status }}: {{ .Annotations.summary | reReplaceAll "&" "&amp;" | reReplaceAll "<" "&lt;" | reReplaceAll ">" "&gt;" }}
          {{ end }}
