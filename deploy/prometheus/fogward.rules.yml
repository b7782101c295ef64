# `max_over_time` keeps an alert firing through a short gap, so that a flapping one pages once.
groups:
  - name: fogward
    rules:
      - alert: FogwardOrchestratorDown
        expr: up{job="fogward"} == 0 or absent(up{job="fogward"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "fogward serve is not responding, so no alarm is sent"

      - alert: FogwardGatewayDown
        expr: fogward_gateway_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "fogward serve is running, but its gateway is not responding"

      - alert: FogwardGatewayRestarting
        expr: changes(fogward_gateway_start_time_seconds[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The gateway keeps restarting"

      - alert: FogwardHistoryUnwritable
        expr: fogward_history_writable == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The history is unwritable, so tasks are rejected. Is the disk full?"

      - alert: FogwardStorageLow
        expr: fogward_disk_free_bytes < 1e9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The state directory has under 1 GB of free space"

      - alert: FogwardMachineAlarm
        expr: >-
          max without (trusted) (max_over_time(fogward_alarm_open[5m]))
          unless max_over_time(fogward_alarm_shelved[5m])
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.machine }} shows the fault {{ $labels.fault }}"

      - alert: FogwardIncident
        expr: sum_over_time(fogward_incident_open{topic!="balance"}[5m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subject }} has a {{ $labels.topic }} incident"

      - alert: FogwardNoAgentReady
        expr: >-
          count without (node, state) (fogward_node_state{node!="cloud"})
          unless count without (node, state) (fogward_node_state{node!="cloud", state="ready"})
          unless fogward_drills > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "No agent is ready, so the orchestrator runs every task itself"

      - alert: FogwardTasksFailing
        expr: >-
          rate(fogward_tasks_failed_total[5m])
          / (rate(fogward_tasks_failed_total[5m]) + rate(fogward_tasks_answered_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the tasks of {{ $labels.machine }} are failing"

      - alert: FogwardAnswersUntrusted
        expr: >-
          sum without (status) (rate(fogward_windows_total{status="untrusted"}[10m]))
          / sum without (status) (rate(fogward_windows_total[10m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the windows of {{ $labels.machine }} are untrusted"

      - alert: FogwardBundleRefused
        expr: fogward_rollout_failed == 1 or fogward_node_bundle_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A bundle did not go into service on {{ $labels.machine }}{{ $labels.node }}"

      - alert: FogwardNoticesUndelivered
        expr: fogward_notice_wait_seconds > 300 or time() - fogward_notice_lost_time_seconds < 3600
        labels: {severity: critical}
        annotations:
          summary: "Notifications are not reaching the {{ $labels.receiver }} receiver"

  # A drill really loads a node and delays its link, so those rules are suspended during one.
  - name: fogward-nodes
    rules:
      - alert: FogwardNodeHot
        expr: avg_over_time(fogward_node_temperature_celsius[1m]) > 80
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The processor of {{ $labels.node }} is at {{ $value | printf \"%.0f\" }} °C"

      - alert: FogwardNodeUnderVoltage
        expr: max_over_time(fogward_node_throttling{flag="under_voltage"}[10m]) == 1
        labels: {severity: warning}
        annotations:
          summary: "The supply voltage of {{ $labels.node }} is too low"

      - alert: FogwardNodeThrottled
        expr: >-
          max without (flag) (avg_over_time(fogward_node_throttling{flag!="under_voltage"}[5m])) > 0.25
          or (
            avg_over_time(fogward_node_cgroup_throttled_ratio[5m]) > 0.25
            unless on (job, instance) max_over_time(fogward_drills[5m]) > 0
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is throttled {{ $value | humanizePercentage }} of the time"

      - alert: FogwardNodeCpuPressure
        expr: >-
          avg_over_time(fogward_node_pressure_ratio{resource="cpu"}[5m]) > 0.5
          unless on (job, instance) max_over_time(fogward_drills[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Processes on {{ $labels.node }} wait for a core {{ $value | humanizePercentage }} of the time"

      # A restart resets the growth, so a diagnosed leak fires too.
      - alert: FogwardNodeMemoryGrowing
        expr: >-
          (
            deriv(fogward_node_memory_growth_bytes[30m]) * 3600 > 20e6
            and deriv(fogward_node_memory_growth_bytes[30m]) * 86400 > fogward_node_memory_headroom_bytes
            and fogward_node_memory_growth_bytes - fogward_node_memory_growth_bytes offset 10m > 1e6
            unless on (job, instance) max_over_time(fogward_drills[30m]) > 0
          )
          or max by (job, instance, node) (label_replace(
            max_over_time(fogward_incident_finding{mode="memory_leak"}[1h]), "node", "$1", "subject", "(.*)"
          ))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} is leaking memory"

      - alert: FogwardNodeMemoryLow
        expr: >-
          fogward_node_memory_headroom_bytes < 64e6
          unless on (job, instance) fogward_drills > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.node }} has {{ $value | humanize }}B of memory left"

      - alert: FogwardLinkSlow
        expr: >-
          quantile_over_time(0.5, fogward_node_round_trip_seconds[2m]) > 1.5
          unless on (job, instance) max_over_time(fogward_drills[2m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A ping to {{ $labels.node }} takes {{ $value | humanizeDuration }}"

      - alert: FogwardLinkDegraded
        expr: sum_over_time(fogward_incident_finding{mode=~"latency|loss|congest"}[5m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The link to {{ $labels.subject }} is degraded: {{ $labels.mode }}"

      - alert: FogwardProbesFailing
        expr: increase(fogward_node_failed_probes_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} failed a known-answer probe, so its recent results may be wrong"

      - alert: FogwardChannelDisabled
        expr: sum_over_time(fogward_channel_disabled[5m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.machine }} is predicted without {{ $labels.channel }}, whose readings are missing"
