# Deep Q-learning, for your own scene: add --env.
# These are its defaults. docs/reference.md explains each; 'unity-rl check dqn' lists the rest.
max_steps: 1_000_000

algorithm:
  name: dqn
  hidden_sizes: [128, 128]
  learning_rate: 0.001
  batch_size: 128
  steps_per_update: 10.0
  gamma: 0.99
  n_step: 3
  tau: 0.02
  double: true
  exploration:
    kind: epsilon
    start: 1.0
    end: 0.03
    steps: 20000
  warmup:
    steps: 1000
