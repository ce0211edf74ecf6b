env: standin:reacher
target_return: 30

algorithm:
  name: ppo
  hidden_sizes: [64, 64]
  activation: tanh
  critic_learning_rate: 0.004
  rollout_size: 4096
  actor_epochs: 8
  critic_epochs: 8
  gamma: 0.96
  gae_lambda: 0.7  # the reward is sparse, so the critic is a better guide than the sampled return
  entropy_weight: 0.001
