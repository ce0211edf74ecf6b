# Soft Actor-Critic for your own scene: add --env. These values are also the defaults.
# docs/reference.md explains each, and 'unity-rl check sac' lists the rest.
max_steps: 1_000_000

algorithm:
  name: sac
  hidden_sizes: [128, 128]
  normalize_observations: true
  normalize_rewards: true
  learning_rate: 0.002
  batch_size: 256
  steps_per_update: 10
  gamma: 0.99
  n_step: 3
  tau: 0.02
  temperature: 0.03
  learn_temperature: true
  warmup:
    steps: 1000
