# Nodes that are slow or wrong but still answer, one mode at a time.
data: ajp
train_budget_s: 20
seed: 1
factors:
  node_failure: [1]
how:
  node_failure: [cpu_exhaustion, memory_leak, throttle, corrupt_output]
strength:
  memory_leak: 30       # MB/s. The other modes have their default strengths.
tasks_per_scenario: 80  # At least 8 s, since a gray failure is diagnosed from a trace.
policies: [none, default]
gates:
  - {metric: lost_tasks, max: 0}
