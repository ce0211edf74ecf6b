env: standin:camera
target_return: 0.8
max_steps: 100_000

algorithm:
  name: ppo
  shared_body: true
  rollout_size: 1024
  batch_size: 128
  actor_epochs: 4
  critic_epochs: 4
  gamma: 0.9
  gae_lambda: 0.9
