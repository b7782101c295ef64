# FAIR's full factorial: 1,458 scenarios of 5 tasks. For real test-rig data, set data to hydraulic.
data: ajp
seed: 1
factors:
  sensor_failure: [0, 1, 2]
  noise: [0, 2]
  shift: [0, 1, 2]
  imbalance: [0, 1, 2]
  singular_pipeline: [0, 1, 2]
  node_failure: [0, 1, 2]
  link_failure: [0, 1, 2]
tasks_per_scenario: 5
hazard_tasks: 2
policies: [retry, fair, default]
gates:
  - {metric: lost_tasks, max: 0}
