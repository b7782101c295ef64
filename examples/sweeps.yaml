# Finds the strength at which each hazard takes macro-F1 below 0.75, with and without the guard.
data: ajp
seed: 1
sweep:
  sensor_failure: [0.1, 0.2, 0.4, 0.7, 1]
  noise: auto           # Seven strengths, from harmless to gross.
  shift: auto
  singular_pipeline: [0.33, 0.66, 1]
  drift: auto
  hum: auto
  dropouts: auto
  clipping: auto
policies: [retry, default]
gates:
  - {metric: lost_tasks, max: 0}
