# Attacks and tampering, alone and together, with and without a failed sensor.
data: ajp
seed: 1
factors:
  adversarial: [0, 1, 2]
  physical: [0, 1, 2]
  sensor_failure: [0, 1]
replicates: 10
tasks_per_scenario: 5
train_budget_s: 30
policies: [none, default]
gates:
  - {metric: lost_tasks, max: 0}
