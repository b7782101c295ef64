# fogward campaign run examples/campaign.yaml --out runs/example
data: ajp               # Simulated. Replace it with the path of your held-out recordings.
# bundle: my-bundle     # Your bundle. If omitted, one is trained for each of five machines.
train_budget_s: 20
seed: 1
design: full
factors:
  sensor_failure: [0, 1, 2]
  shift: [0, 2]
  singular_pipeline: [0, 2]
  node_failure: [0, 1]
policies: [retry, fair, default]
gates:
  - {metric: lost_tasks, max: 0}
  - {metric: silent_errors, max: 0.02}
  - {metric: performance_lost, max: 0.1}
  - {metric: fd, layer: cyber-physical, stat: median, max: 2.0}
