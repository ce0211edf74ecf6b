behaviors:
  Gate:
    trainer_type: poca
    hyperparameters:
      batch_size: 128
      buffer_size: 1024
      learning_rate: 0.003
    network_settings:
      hidden_units: 32
      num_layers: 2
    max_steps: 24000
    checkpoint_interval: 12000
    summary_freq: 6000
    reward_signals:
      extrinsic:
        gamma: 0.9
