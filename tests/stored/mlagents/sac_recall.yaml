behaviors:
  Recall:
    trainer_type: sac
    hyperparameters:
      batch_size: 64
      buffer_size: 50000
      steps_per_update: 20
      learning_rate: 0.001
      init_entcoef: 0.05
    network_settings:
      hidden_units: 32
      num_layers: 2
      memory:
        memory_size: 32
        sequence_length: 16
    max_steps: 6000
    checkpoint_interval: 3000
    summary_freq: 1500
    reward_signals:
      extrinsic:
        gamma: 0.9
