env: standin:camera
target_return: 0.8
max_steps: 100_000

algorithm:
  name: dqn
  batch_size: 64
  steps_per_update: 16
  gamma: 0.9
  exploration:
    steps: 10_000
