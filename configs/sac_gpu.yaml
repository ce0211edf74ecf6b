# Soft Actor-Critic with large batches, for a GPU and a scene with hundreds of agents: add --env.
# It has had no long run on a GPU. Settings left out are those of sac.yaml.
max_steps: 20_000_000
checkpoint_interval: 1_000_000
log_interval: 50_000

algorithm:
  name: sac
  hidden_sizes: [512, 512]
  batch_size: 4096
  steps_per_update: 160  # each step is drawn as often as in sac.yaml
  learning_rate: 0.001
  warmup:
    steps: 20_000
