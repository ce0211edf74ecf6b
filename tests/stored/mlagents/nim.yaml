behaviors:
  Nim:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 1024
      learning_rate: 0.003
    network_settings:
      hidden_units: 32
      num_layers: 2
    max_steps: 12000
    checkpoint_interval: 6000
    summary_freq: 3000
    reward_signals:
      extrinsic:
        gamma: 0.9
    self_play:
      save_steps: 2000
      swap_steps: 1000
      team_change: 5000
