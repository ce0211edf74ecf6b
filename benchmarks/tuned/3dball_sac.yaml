env: standin:3dball
target_return: 90
max_steps: 300_000

algorithm:
  name: sac
  hidden_sizes: [64, 64]
  learning_rate: 0.001
  steps_per_update: 30
  gamma: 0.98
