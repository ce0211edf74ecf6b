env: standin:3dball
target_return: 90
max_steps: 200_000

algorithm:
  name: ppo
  hidden_sizes: [64, 64]
  rollout_size: 4096
  entropy_weight: 0.001
  # Once the ball stays up there is little to learn from, and a high rate only unlearns the starts.
  learning_rate: 0.0005
  learning_rate_schedule: linear
