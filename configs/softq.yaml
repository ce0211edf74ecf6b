# Q-learning with a softmax policy, for discrete actions in your own scene: add --env.
# These are its defaults. docs/reference.md explains each; 'unity-rl check softq' lists the rest.
max_steps: 1_000_000

algorithm:
  name: softq
  hidden_sizes: [128, 128]
  learning_rate: 0.0015
  batch_size: 128
  steps_per_update: 16.0
  gamma: 0.99
  gamma_warmup_steps: 150_000
  n_step: 3
  tau: 0.05
  advantage_weight: 0.7
  target_entropy_fraction: 0.3
  epsilon: 0.1
  warmup:
    steps: 1000
