behaviors:
  Recall:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 1024
      learning_rate: 0.003
    network_settings:
      hidden_units: 32
      num_layers: 2
      memory:
        memory_size: 32
        sequence_length: 16
    max_steps: 60000
    checkpoint_interval: 30000
    summary_freq: 15000
    reward_signals:
      extrinsic:
        gamma: 0.9
