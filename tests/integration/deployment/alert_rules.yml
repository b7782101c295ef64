# For `promtool test rules`. Each case lists every firing alert, so an unexpected one fails it too.
rule_files: [../../../deploy/prometheus/fogward.rules.yml]
evaluation_interval: 15s
tests:
  - name: a healthy plant with brief, advisory and injected incidents
    interval: 15s
    input_series:
      - {series: 'up{job="fogward"}', values: 1x20 0 0 1x80}
      - {series: fogward_gateway_up, values: 1x30 0 1x70}
      - {series: fogward_gateway_start_time_seconds, values: 1x30 2x70}
      - {series: fogward_history_writable, values: 1x100}
      - {series: fogward_disk_free_bytes, values: 5e10x100}
      - {series: 'fogward_incident_open{subject="pi",topic="node"}', values: _x95 1 stale}
      - {series: 'fogward_incident_open{subject="press",topic="balance"}', values: 1x100}
      - {series: 'fogward_node_state{node="pi",state="gone"}', values: 1x100}
      - {series: fogward_drills, values: 1x100}
      - {series: 'fogward_tasks_answered_total{machine="press"}', values: 0+100x100}
      - {series: 'fogward_tasks_failed_total{machine="press"}', values: 0+1x100}
      - {series: 'fogward_windows_total{machine="press",status="ok"}', values: 0+100x100}
      - {series: 'fogward_windows_total{machine="press",status="untrusted"}', values: 0+5x100}
      - {series: 'fogward_rollout_failed{machine="press"}', values: 0x100}
      - {series: 'fogward_notice_wait_seconds{receiver="webhook"}', values: 20x100}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[25m])
        eval_time: 25m
        exp_samples: []

  - name: healthy nodes, with a satellite link, load peaks and one step in memory
    interval: 15s
    input_series:
      - {series: 'up{job="fogward"}', values: 1x240}
      - {series: fogward_drills, values: 0x240}
      - {series: 'fogward_node_temperature_celsius{node="pi"}', values: 70x40 85x3 70x195}
      - {series: 'fogward_node_throttling{node="pi",flag="under_voltage"}', values: 0x240}
      - {series: 'fogward_node_throttling{node="pi",flag="throttled"}', values: 0x40 1x3 0x195}
      - {series: 'fogward_node_pressure_ratio{node="pi",resource="cpu"}', values: 0.1x40 0.9x7 0.1x191}
      - {series: 'fogward_node_memory_growth_bytes{node="pi"}', values: 0x40 8e7x199}
      - {series: 'fogward_node_memory_headroom_bytes{node="pi"}', values: 3e8x40 2.2e8x199}
      - {series: 'fogward_node_round_trip_seconds{node="pi"}', values: 0.6x40 5 5 0.6x197}
      - {series: 'fogward_node_failed_probes_total{node="pi"}', values: 3x100 0x139}
      - {series: 'fogward_channel_disabled{machine="press",channel="flow"}', values: _x40 1 stale}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: a drill's load, leak, latency and simulated temperature
    interval: 15s
    input_series:
      - {series: 'up{job="fogward"}', values: 1x240}
      - {series: fogward_drills, values: 1x100 0x139}
      - {series: 'fogward_node_simulated_temperature_celsius{node="pi"}', values: 95x100 stale}
      - {series: 'fogward_node_cgroup_throttled_ratio{node="pi"}', values: 0.9x100 0x139}
      - {series: 'fogward_node_pressure_ratio{node="pi",resource="cpu"}', values: 1x100 0x139}
      - {series: 'fogward_node_memory_growth_bytes{node="pi"}', values: 0+2e6x100 0x139}
      - {series: 'fogward_node_memory_headroom_bytes{node="pi"}', values: 2e8-2e6x100 2e8x139}
      - {series: 'fogward_node_round_trip_seconds{node="pi"}', values: 3x100 0.01x139}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: every node alert fires
    interval: 15s
    input_series:
      - {series: 'up{job="fogward"}', values: 1x160}
      - {series: fogward_drills, values: 0x160}
      - {series: 'fogward_node_temperature_celsius{node="pi"}', values: 84.4x160}
      - {series: 'fogward_node_throttling{node="pi",flag="under_voltage"}', values: 0x140 1 0x18}
      - {series: 'fogward_node_throttling{node="pi",flag="throttled"}', values: 1x160}
      - {series: 'fogward_node_throttling{node="pi",flag="frequency_capped"}', values: 1x160}
      - {series: 'fogward_node_cgroup_throttled_ratio{node="pod"}', values: 0.6x160}
      - {series: 'fogward_node_pressure_ratio{node="pi",resource="cpu"}', values: 0.8x160}
      - {series: 'fogward_node_memory_growth_bytes{node="pi"}', values: 0+1e6x160}
      - {series: 'fogward_node_memory_headroom_bytes{node="pi"}', values: 2e8-1e6x160}
      - {series: 'fogward_incident_finding{subject="pod",mode="memory_leak"}', values: _x20 1 stale}
      - {series: 'fogward_node_round_trip_seconds{node="pi"}', values: 2x160}
      - {series: 'fogward_incident_finding{subject="pi",mode="loss"}', values: 1x160}
      - {series: 'fogward_node_failed_probes_total{node="pi"}', values: 0x140 1x19}
      - {series: 'fogward_channel_disabled{machine="press",channel="flow"}', values: 1x160}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="FogwardNodeHot"}', value: 1}
          - {labels: '{alertname="FogwardNodeUnderVoltage"}', value: 1}
          - {labels: '{alertname="FogwardNodeThrottled"}', value: 2}
          - {labels: '{alertname="FogwardNodeCpuPressure"}', value: 1}
          - {labels: '{alertname="FogwardNodeMemoryGrowing"}', value: 2}
          - {labels: '{alertname="FogwardNodeMemoryLow"}', value: 1}
          - {labels: '{alertname="FogwardLinkSlow"}', value: 1}
          - {labels: '{alertname="FogwardLinkDegraded"}', value: 1}
          - {labels: '{alertname="FogwardProbesFailing"}', value: 1}
          - {labels: '{alertname="FogwardChannelDisabled"}', value: 1}
    alert_rule_test:
      - alertname: FogwardNodeHot
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, node: pi}
            exp_annotations: {summary: "The processor of pi is at 84 °C"}
      - alertname: FogwardNodeMemoryLow
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, node: pi}
            exp_annotations: {summary: "The agent on pi has 40MB of memory left"}

  - name: serve is killed
    interval: 15s
    input_series:
      - {series: 'up{job="fogward",instance="a:1"}', values: 1 1 0x10}
    alert_rule_test:
      - {alertname: FogwardOrchestratorDown, eval_time: 1m, exp_alerts: []}
      - alertname: FogwardOrchestratorDown
        eval_time: 90s
        exp_alerts:
          - exp_labels: {severity: critical, job: fogward, instance: "a:1"}
            exp_annotations: {summary: "fogward serve is not responding, so no alarm is sent"}

  - name: nothing scrapes the orchestrator
    input_series:
      - {series: 'up{job="other"}', values: 1x5}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{alertname="FogwardOrchestratorDown"}', value: 1}]

  - name: a flapping alert stays firing, and then clears
    interval: 15s
    input_series:
      - {series: 'up{job="fogward"}', values: 1x100}
      - series: 'fogward_incident_open{subject="pi",topic="node"}'
        values: 1 stale _x3 1 stale _x3 1 stale _x3 1 stale _x3 1 stale _x3 1 stale _x3 1 stale
      - series: 'fogward_alarm_open{machine="press",fault="wear",trusted="true"}'
        values: 1 stale _x13 1 stale _x13 1 stale
      - series: 'fogward_alarm_open{machine="shelved",fault="wear",trusted="true"}'
        values: 1x20 stale
      - {series: 'fogward_alarm_shelved{machine="shelved",fault="wear"}', values: 1x20 stale}
    promql_expr_test:
      - expr: sum by (alertname) (count_over_time(ALERTS{alertstate="firing"}[299s]))
        eval_time: 450s
        exp_samples:
          - {labels: '{alertname="FogwardIncident"}', value: 20}
          - {labels: '{alertname="FogwardMachineAlarm"}', value: 20}
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 15m, exp_samples: []}

  - name: every other alert fires
    interval: 15s
    input_series:
      - {series: 'up{job="fogward"}', values: 1x100}
      - {series: fogward_gateway_up, values: 0x100}
      - {series: fogward_gateway_start_time_seconds, values: 0+1x100}
      - {series: fogward_history_writable, values: 0x100}
      - {series: fogward_disk_free_bytes, values: 5e8x100}
      - {series: 'fogward_node_state{node="pi",state="gone"}', values: 1x100}
      - {series: 'fogward_node_state{node="cloud",state="ready"}', values: 1x100}
      - {series: fogward_drills, values: 0x100}
      - {series: 'fogward_tasks_answered_total{machine="press"}', values: 0+100x100}
      - {series: 'fogward_tasks_failed_total{machine="press"}', values: 0+10x100}
      - {series: 'fogward_windows_total{machine="press",status="ok"}', values: 0+100x100}
      - {series: 'fogward_windows_total{machine="press",status="untrusted"}', values: 0+50x100}
      - {series: 'fogward_rollout_failed{machine="press"}', values: 1x100}
      - {series: 'fogward_node_bundle_refused{node="pi"}', values: 1x100}
      - {series: 'fogward_notice_wait_seconds{receiver="webhook"}', values: 0+15x100}
      - {series: 'fogward_notice_lost_time_seconds{receiver="mqtt"}', values: 60x100}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 24m
        exp_samples:
          - {labels: '{alertname="FogwardGatewayDown"}', value: 1}
          - {labels: '{alertname="FogwardGatewayRestarting"}', value: 1}
          - {labels: '{alertname="FogwardHistoryUnwritable"}', value: 1}
          - {labels: '{alertname="FogwardStorageLow"}', value: 1}
          - {labels: '{alertname="FogwardNoAgentReady"}', value: 1}
          - {labels: '{alertname="FogwardTasksFailing"}', value: 1}
          - {labels: '{alertname="FogwardAnswersUntrusted"}', value: 1}
          - {labels: '{alertname="FogwardBundleRefused"}', value: 2}
          - {labels: '{alertname="FogwardNoticesUndelivered"}', value: 2}
