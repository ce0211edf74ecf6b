# The stand-in game for memory. Settings left out are those of ppo.yaml.
env: standin:recall
algorithm:
  name: ppo
  hidden_sizes: [64, 64]
  learning_rate: 0.003
  critic_learning_rate: 0.003
  rollout_size: 1024
  actor_epochs: 3
  critic_epochs: 3
  gamma: 0.9
  memory: {size: 64, sequence_length: 16}
