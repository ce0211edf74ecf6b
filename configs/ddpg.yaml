# Deep Deterministic Policy Gradient, for your own scene: add --env.
# These are its defaults. docs/reference.md explains each; 'unity-rl check ddpg' lists the rest.
max_steps: 1_000_000

algorithm:
  name: ddpg
  hidden_sizes: [128, 128]
  learning_rate: 0.001
  critic_learning_rate: 0.002
  batch_size: 256
  steps_per_update: 10.0
  gamma: 0.99
  n_step: 3
  tau: 0.02
  noise:
    kind: gaussian
    sigma: 0.3
  warmup:
    steps: 1000
