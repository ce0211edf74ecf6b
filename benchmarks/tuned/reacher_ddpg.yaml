env: standin:reacher
target_return: 30

algorithm:
  name: ddpg
  hidden_sizes: [64, 64]
  learning_rate: 0.003
  critic_learning_rate: 0.005
  steps_per_update: 20
  gamma: 0.96
  n_step: 5
  saturation_penalty: 0.01
  warmup:  # as in the reacher preset
    steps: 10_000
    distribution: gaussian
    gaussian_sigma: 0.2
    ou_sigma: 0.15
    ou_theta: 0.03
    steps_per_update: 20
