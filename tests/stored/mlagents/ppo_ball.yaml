behaviors:
  3DBall:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 1024
      learning_rate: 0.001
    network_settings:
      hidden_units: 32
      num_layers: 2
      normalize: true
    max_steps: 50000
    checkpoint_interval: 25000
    summary_freq: 12500
    reward_signals:
      extrinsic:
        gamma: 0.99
environment_parameters:
  mass:
    curriculum:
    - name: a
      completion_criteria:
        measure: progress
        behavior: 3DBall
        threshold: 0.3
      value: 1.0
    - name: b
      value: 1.5
