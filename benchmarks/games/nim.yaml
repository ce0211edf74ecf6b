# The stand-in game for self-play. Settings left out are those of ppo.yaml.
env: standin:nim
self_play: {save_steps: 2000, window: 5, team_change: 100_000}
algorithm:
  name: ppo
  hidden_sizes: [64, 64]
  learning_rate: 0.003
  critic_learning_rate: 0.003
  rollout_size: 1024
  actor_epochs: 3
  critic_epochs: 3
  gamma: 0.9
