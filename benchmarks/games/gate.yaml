# The stand-in game for groups. Settings left out are those of poca.yaml.
env: standin:gate
algorithm:
  name: poca
  hidden_sizes: [64, 64]
  learning_rate: 0.003
  critic_learning_rate: 0.003
  rollout_size: 1024
  actor_epochs: 3
  critic_epochs: 3
  gamma: 0.9
  attention_size: 16
