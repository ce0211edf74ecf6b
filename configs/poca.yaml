# MA-POCA, for groups of agents in your own scene: add --env.
# These are its defaults. docs/reference.md explains each; 'unity-rl check poca' lists the rest.
max_steps: 1_000_000

algorithm:
  name: poca
  hidden_sizes: [128, 128]
  attention_size: 64
  learning_rate: 0.001
  critic_learning_rate: 0.002
  rollout_size: 2048
  batch_size: 256
  actor_epochs: 6
  critic_epochs: 6
  gamma: 0.99
  gae_lambda: 0.95
  clip: 0.2
  entropy_weight: 0.003
