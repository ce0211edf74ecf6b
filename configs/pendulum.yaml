env: gym:Pendulum-v1
target_return: -200
max_steps: 200_000
algorithm:
  hidden_sizes: [64, 64]
  learning_rate: 5e-3
  gamma: 0.98
  tau: 0.05
