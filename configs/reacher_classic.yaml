# SAC in its original form, with a state-value network and a fixed temperature, after a long
# warm-up. It is a reference point; the reacher preset gets there much sooner.
env: standin:reacher
max_steps: 10_000_000  # 500 episodes of 20 arms, of which the first 100 are warm-up
# Until 100 episodes in a row, each averaged over the 20 arms, average 30
target_return: 30
target_window: 100
average_over_agents: true

algorithm:
  name: sac
  value_network: true
  temperature: 1.0e-5
  learn_temperature: false
  hidden_sizes: [400, 300]
  activation: relu
  layer_norm: false
  normalize_observations: false
  normalize_rewards: false
  batch_size: 64
  learning_rate: 0.001
  tau: 0.005  # Polyak 0.995
  gamma: 0.99
  n_step: 1
  replay_size: 100_000
  steps_per_update: 100
  warmup:
    steps: 2_000_000  # 100,000 for each of 20 agents
    distribution: gaussian
    ou_sigma: 0.2
    steps_per_update: 100
