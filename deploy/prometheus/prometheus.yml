# The plant file has `metrics: 127.0.0.1:9464`. The rules select the orchestrator by `job_name`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - fogward.rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: fogward
    static_configs:
      - targets: ["127.0.0.1:9464"]
