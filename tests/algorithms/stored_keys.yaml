# See test_stored_keys.py. A tensor is given by its shape, and a plain value by its type.
cacla:
  order in optimizers:
    actor_optimizer: [policy/actor.layers.0.weight, policy/actor.layers.0.bias, policy/actor.head.weight,
      policy/actor.head.bias]
    critic_optimizer: [value/layers.0.weight, value/layers.0.bias, value/layers.1.weight, value/layers.1.bias,
      policy/encoder.image_encoders.0.layers.1.weight, policy/encoder.image_encoders.0.layers.1.bias]
  places in snapshots: {actor.head.bias: 6927, actor.head.weight: 6917, actor.layers.0.bias: 6912, actor.layers.0.weight: 6272,
    encoder.image_encoders.0.background.counts: 0, encoder.image_encoders.0.background.image: 6932, encoder.image_encoders.0.background.is_used: 6980,
    encoder.image_encoders.0.is_normalized: 6931, encoder.image_encoders.0.layers.1.bias: 6144, encoder.image_encoders.0.layers.1.weight: 0,
    encoder.normalizer.clip: 6930}
  random: [noise, replay, torch, warmup]
  state:
    actor_optimizer:
      means: [5x128, '5', 2x5, '2']
      squares: [5x128, '5', 2x5, '2']
      steps: [scalar, scalar, scalar, scalar]
    critic_optimizer:
      means: [1x128x5, 1x1x5, 1x5x1, 1x1x1, 128x48, '128']
      squares: [1x128x5, 1x1x5, 1x5x1, 1x1x1, 128x48, '128']
      steps: [scalar, scalar, scalar, scalar, scalar, scalar]
    episodes: int
    policy:
      actor.head.bias: '2'
      actor.head.weight: 2x5
      actor.layers.0.bias: '5'
      actor.layers.0.weight: 5x128
      encoder.image_encoders.0.background.counts: 3x4x4
      encoder.image_encoders.0.background.image: 3x4x4
      encoder.image_encoders.0.background.is_used: scalar
      encoder.image_encoders.0.is_normalized: scalar
      encoder.image_encoders.0.layers.1.bias: '128'
      encoder.image_encoders.0.layers.1.weight: 128x48
      encoder.normalizer._extra_state:
        first_batches: []
        moments: 3x0
        range: {batches: int, highs: '0x0', huge_batches: '0', lows: '0x0'}
      encoder.normalizer.clip: scalar
      encoder.normalizer.mean: '0'
      encoder.normalizer.scale: '0'
    reward_history:
      period: {agents: int, endings: int, exchanges: int, logs: float, rewards: int, squares: float, steps: int}
      periods: []
    reward_scaler:
      clip: NoneType
      count: int
      enabled: bool
      factor: float
      goal: [float, int]
      range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      sum_of_squares: float
    schedule: {owed: float, transitions: int}
    target:
      network: {layers.0.bias: 1x1x5, layers.0.weight: 1x128x5, layers.1.bias: 1x1x1, layers.1.weight: 1x5x1}
      steps: int
    transitions: int
    updates: int
    value: {layers.0.bias: 1x1x5, layers.0.weight: 1x128x5, layers.1.bias: 1x1x1, layers.1.weight: 1x5x1}
ddpg:
  order in optimizers:
    actor_optimizer: [policy/actor.layers.0.weight, policy/actor.layers.0.bias, policy/actor.head.weight,
      policy/actor.head.bias]
    critic_optimizer: [critics/layers.0.weight, critics/layers.0.bias, critics/layers.1.weight, critics/layers.1.bias,
      policy/encoder.image_encoders.0.layers.1.weight, policy/encoder.image_encoders.0.layers.1.bias]
  places in snapshots: {actor.head.bias: 6927, actor.head.weight: 6917, actor.layers.0.bias: 6912, actor.layers.0.weight: 6272,
    encoder.image_encoders.0.background.counts: 0, encoder.image_encoders.0.background.image: 6932, encoder.image_encoders.0.background.is_used: 6980,
    encoder.image_encoders.0.is_normalized: 6931, encoder.image_encoders.0.layers.1.bias: 6144, encoder.image_encoders.0.layers.1.weight: 0,
    encoder.normalizer.clip: 6930}
  random: [noise, replay, torch, warmup]
  state:
    actor_optimizer:
      means: [5x128, '5', 2x5, '2']
      squares: [5x128, '5', 2x5, '2']
      steps: [scalar, scalar, scalar, scalar]
    critic_optimizer:
      means: [1x130x5, 1x1x5, 1x5x1, 1x1x1, 128x48, '128']
      squares: [1x130x5, 1x1x5, 1x5x1, 1x1x1, 128x48, '128']
      steps: [scalar, scalar, scalar, scalar, scalar, scalar]
    critics: {layers.0.bias: 1x1x5, layers.0.weight: 1x130x5, layers.1.bias: 1x1x1, layers.1.weight: 1x5x1}
    episodes: int
    policy:
      actor.head.bias: '2'
      actor.head.weight: 2x5
      actor.layers.0.bias: '5'
      actor.layers.0.weight: 5x128
      encoder.image_encoders.0.background.counts: 3x4x4
      encoder.image_encoders.0.background.image: 3x4x4
      encoder.image_encoders.0.background.is_used: scalar
      encoder.image_encoders.0.is_normalized: scalar
      encoder.image_encoders.0.layers.1.bias: '128'
      encoder.image_encoders.0.layers.1.weight: 128x48
      encoder.normalizer._extra_state:
        first_batches: []
        moments: 3x0
        range: {batches: int, highs: '0x0', huge_batches: '0', lows: '0x0'}
      encoder.normalizer.clip: scalar
      encoder.normalizer.mean: '0'
      encoder.normalizer.scale: '0'
    reward_history:
      period: {agents: int, endings: int, exchanges: int, logs: float, rewards: int, squares: float, steps: int}
      periods: []
    reward_scaler:
      clip: NoneType
      count: int
      enabled: bool
      factor: float
      goal: [float, int]
      range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      sum_of_squares: float
    schedule: {owed: float, transitions: int}
    target_actor:
      network: {head.bias: '2', head.weight: 2x5, layers.0.bias: '5', layers.0.weight: 5x128}
      steps: int
    target_critics:
      network: {layers.0.bias: 1x1x5, layers.0.weight: 1x130x5, layers.1.bias: 1x1x1, layers.1.weight: 1x5x1}
      steps: int
    transitions: int
    updates: int
dqn:
  order in optimizers:
    optimizer: [policy/encoder.image_encoders.0.layers.1.weight, policy/encoder.image_encoders.0.layers.1.bias,
      policy/actor.layers.0.weight, policy/actor.layers.0.bias, policy/actor.head.weight, policy/actor.head.bias]
  places in snapshots: {actor.head.bias: 6932, actor.head.weight: 6917, actor.layers.0.bias: 6912, actor.layers.0.weight: 6272,
    encoder.image_encoders.0.background.counts: 0, encoder.image_encoders.0.background.image: 6938, encoder.image_encoders.0.background.is_used: 6986,
    encoder.image_encoders.0.is_normalized: 6937, encoder.image_encoders.0.layers.1.bias: 6144, encoder.image_encoders.0.layers.1.weight: 0,
    encoder.normalizer.clip: 6936}
  random: [noise, replay, torch, warmup]
  state:
    episodes: int
    optimizer:
      means: [128x48, '128', 5x128, '5', 3x5, '3']
      squares: [128x48, '128', 5x128, '5', 3x5, '3']
      steps: [scalar, scalar, scalar, scalar, scalar, scalar]
    policy:
      actor.head.bias: '3'
      actor.head.weight: 3x5
      actor.layers.0.bias: '5'
      actor.layers.0.weight: 5x128
      encoder.image_encoders.0.background.counts: 3x4x4
      encoder.image_encoders.0.background.image: 3x4x4
      encoder.image_encoders.0.background.is_used: scalar
      encoder.image_encoders.0.is_normalized: scalar
      encoder.image_encoders.0.layers.1.bias: '128'
      encoder.image_encoders.0.layers.1.weight: 128x48
      encoder.normalizer._extra_state:
        first_batches: []
        moments: 3x0
        range: {batches: int, highs: '0x0', huge_batches: '0', lows: '0x0'}
      encoder.normalizer.clip: scalar
      encoder.normalizer.mean: '0'
      encoder.normalizer.scale: '0'
    reward_history:
      period: {agents: int, endings: int, exchanges: int, logs: float, rewards: int, squares: float, steps: int}
      periods: []
    reward_scaler:
      clip: NoneType
      count: int
      enabled: bool
      factor: float
      goal: [float, int]
      range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      sum_of_squares: float
    schedule: {owed: float, transitions: int}
    target_encoder:
      network:
        image_encoders.0.background.counts: 3x4x4
        image_encoders.0.background.image: 3x4x4
        image_encoders.0.background.is_used: scalar
        image_encoders.0.is_normalized: scalar
        image_encoders.0.layers.1.bias: '128'
        image_encoders.0.layers.1.weight: 128x48
        normalizer._extra_state:
          first_batches: []
          moments: 3x0
          range: {batches: int, highs: '0x0', huge_batches: '0', lows: '0x0'}
        normalizer.clip: scalar
        normalizer.mean: '0'
        normalizer.scale: '0'
      steps: int
    target_heads:
      network: {head.bias: '3', head.weight: 3x5, layers.0.bias: '5', layers.0.weight: 5x128}
      steps: int
    transitions: int
    updates: int
experience of poca:
  branch_rewards: 2x0
  continuous_actions: 2x1
  discrete_actions: 2x0
  exchange_ends: [int, int, int]
  forbidden: 2x0
  log_probabilities: '2'
  membership: ['2', '2', '2', '2']
  next_forbidden: 2x0
  next_observations: [2x1]
  numbers: '2'
  observations: [2x1]
  previous: '2'
  rewards: '2'
  terminated: '2'
  truncated: '2'
  workers: '2'
experience of ppo:
  branch_rewards: 2x0
  continuous_actions: 2x1
  discrete_actions: 2x0
  exchange_ends: [int, int, int]
  forbidden: 2x0
  log_probabilities: '2'
  membership: []
  next_forbidden: 2x0
  next_observations: [2x1]
  numbers: '2'
  observations: [2x1]
  previous: '2'
  rewards: '2'
  terminated: '2'
  truncated: '2'
  workers: '2'
experience of sac:
  continuous_actions: 3x1
  discrete_actions: 3x0
  forbidden: 3x0
  priorities: '4'
  rewards: 3x1
  rows: [int, int]
  rows_back: '3'
  sensor_0: 3x1
  shaped_rows: NoneType
  terminal: '3'
poca:
  order in optimizers:
    actor_optimizer: [policy/encoder.image_encoders.0.layers.1.weight, policy/encoder.image_encoders.0.layers.1.bias,
      policy/memory.embedding.weight, policy/memory.embedding.bias, policy/memory.from_input.weight, policy/memory.from_input.bias,
      policy/memory.from_output.weight, policy/actor.layers.0.weight, policy/actor.layers.0.bias, policy/actor.head.weight,
      policy/actor.head.bias]
    critic_optimizer: [critic_encoder/image_encoders.0.layers.1.weight, critic_encoder/image_encoders.0.layers.1.bias,
      critic/observer.layers.0.weight, critic/observer.layers.0.bias, critic/observer.head.weight, critic/observer.head.bias,
      critic/actor.layers.0.weight, critic/actor.layers.0.bias, critic/actor.head.weight, critic/actor.head.bias,
      critic/attention.queries_keys_values.weight, critic/attention.queries_keys_values.bias, critic/attention.output.weight,
      critic/attention.output.bias, critic/value_head.head.weight, critic/value_head.head.bias, critic/baseline_head.head.weight,
      critic/baseline_head.head.bias]
  places in snapshots: {actor.head.bias: 7418, actor.head.weight: 7403, actor.layers.0.bias: 7398, actor.layers.0.weight: 6743,
    encoder.image_encoders.0.background.counts: 0, encoder.image_encoders.0.background.image: 7424, encoder.image_encoders.0.background.is_used: 7472,
    encoder.image_encoders.0.is_normalized: 7423, encoder.image_encoders.0.layers.1.bias: 6144, encoder.image_encoders.0.layers.1.weight: 0,
    encoder.normalizer.clip: 7422, memory.embedding.bias: 6656, memory.embedding.weight: 6272, memory.from_input.bias: 6695,
    memory.from_input.weight: 6659, memory.from_output.weight: 6707}
  random: [torch]
  state:
    actor_optimizer:
      means: [128x48, '128', 3x128, '3', 12x3, '12', 12x3, 5x131, '5', 3x5, '3']
      squares: [128x48, '128', 3x128, '3', 12x3, '12', 12x3, 5x131, '5', 3x5, '3']
      steps: [scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar]
    critic: {actor.head.bias: '8', actor.head.weight: 8x5, actor.layers.0.bias: '5', actor.layers.0.weight: 5x134,
      attention.output.bias: '8', attention.output.weight: 8x8, attention.queries_keys_values.bias: '24',
      attention.queries_keys_values.weight: 24x8, baseline_head.head.bias: '1', baseline_head.head.weight: 1x9,
      observer.head.bias: '8', observer.head.weight: 8x5, observer.layers.0.bias: '5', observer.layers.0.weight: 5x131,
      value_head.head.bias: '1', value_head.head.weight: 1x9}
    critic_encoder:
      image_encoders.0.background.counts: 3x4x4
      image_encoders.0.background.image: 3x4x4
      image_encoders.0.background.is_used: scalar
      image_encoders.0.is_normalized: scalar
      image_encoders.0.layers.1.bias: '128'
      image_encoders.0.layers.1.weight: 128x48
      normalizer._extra_state:
        first_batches: []
        moments: 3x0
        range: {batches: int, highs: '0x0', huge_batches: '0', lows: '0x0'}
      normalizer.clip: scalar
      normalizer.mean: '0'
      normalizer.scale: '0'
    critic_optimizer:
      means: [128x48, '128', 5x131, '5', 8x5, '8', 5x134, '5', 8x5, '8', 24x8, '24', 8x8, '8', 1x9, '1',
        1x9, '1']
      squares: [128x48, '128', 5x131, '5', 8x5, '8', 5x134, '5', 8x5, '8', 24x8, '24', 8x8, '8', 1x9,
        '1', 1x9, '1']
      steps: [scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar,
        scalar, scalar, scalar, scalar, scalar, scalar, scalar]
    episodes: int
    policy:
      actor.head.bias: '3'
      actor.head.weight: 3x5
      actor.layers.0.bias: '5'
      actor.layers.0.weight: 5x131
      encoder.image_encoders.0.background.counts: 3x4x4
      encoder.image_encoders.0.background.image: 3x4x4
      encoder.image_encoders.0.background.is_used: scalar
      encoder.image_encoders.0.is_normalized: scalar
      encoder.image_encoders.0.layers.1.bias: '128'
      encoder.image_encoders.0.layers.1.weight: 128x48
      encoder.normalizer._extra_state:
        first_batches: []
        moments: 3x0
        range: {batches: int, highs: '0x0', huge_batches: '0', lows: '0x0'}
      encoder.normalizer.clip: scalar
      encoder.normalizer.mean: '0'
      encoder.normalizer.scale: '0'
      log_deviations: '0'
      memory.embedding.bias: '3'
      memory.embedding.weight: 3x128
      memory.from_input.bias: '12'
      memory.from_input.weight: 12x3
      memory.from_output.weight: 12x3
    reward_history:
      period: {agents: int, endings: int, exchanges: int, logs: float, rewards: int, squares: float, steps: int}
      periods: []
    reward_scaler:
      clip: NoneType
      count: int
      enabled: bool
      factor: float
      goal: [float, int]
      range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      sum_of_squares: float
    transitions: int
    updates: int
ppo:
  order in optimizers:
    actor_optimizer: [policy/log_deviations, policy/encoder.image_encoders.0.layers.0.weight, policy/encoder.image_encoders.0.layers.0.bias,
      policy/encoder.image_encoders.0.layers.2.weight, policy/encoder.image_encoders.0.layers.2.bias,
      policy/encoder.image_encoders.0.layers.5.weight, policy/encoder.image_encoders.0.layers.5.bias,
      policy/encoder.entities.embeddings.0.weight, policy/encoder.entities.embeddings.0.bias, policy/encoder.entities.context.weight,
      policy/encoder.entities.attention.queries_keys_values.weight, policy/encoder.entities.attention.queries_keys_values.bias,
      policy/encoder.entities.attention.output.weight, policy/encoder.entities.attention.output.bias,
      policy/encoder.hyper.embedding.weight, policy/encoder.hyper.embedding.bias, policy/encoder.hyper.code.weight,
      policy/encoder.hyper.code.bias, policy/encoder.hyper.bases.weight, policy/encoder.hyper.bases.bias,
      policy/memory.embedding.weight, policy/memory.embedding.bias, policy/memory.from_input.weight, policy/memory.from_input.bias,
      policy/memory.from_output.weight, policy/actor.layers.0.weight, policy/actor.layers.0.bias, policy/actor.head.weight,
      policy/actor.head.bias]
    critic_optimizer: [critic/0.image_encoders.0.layers.0.weight, critic/0.image_encoders.0.layers.0.bias,
      critic/0.image_encoders.0.layers.2.weight, critic/0.image_encoders.0.layers.2.bias, critic/0.image_encoders.0.layers.5.weight,
      critic/0.image_encoders.0.layers.5.bias, critic/0.entities.embeddings.0.weight, critic/0.entities.embeddings.0.bias,
      critic/0.entities.context.weight, critic/0.entities.attention.queries_keys_values.weight, critic/0.entities.attention.queries_keys_values.bias,
      critic/0.entities.attention.output.weight, critic/0.entities.attention.output.bias, critic/0.hyper.embedding.weight,
      critic/0.hyper.embedding.bias, critic/0.hyper.code.weight, critic/0.hyper.code.bias, critic/0.hyper.bases.weight,
      critic/0.hyper.bases.bias, critic/1.layers.0.weight, critic/1.layers.0.bias, critic/1.head.weight,
      critic/1.head.bias]
  places in snapshots: {actor.head.bias: 46150, actor.head.weight: 46125, actor.layers.0.bias: 46120,
    actor.layers.0.weight: 45250, encoder.entities.attention.output.bias: 22962, encoder.entities.attention.output.weight: 22898,
    encoder.entities.attention.queries_keys_values.bias: 22874, encoder.entities.attention.queries_keys_values.weight: 22682,
    encoder.entities.context.weight: 21634, encoder.entities.embeddings.0.bias: 21626, encoder.entities.embeddings.0.weight: 21602,
    encoder.entities.normalizers.0.clip: 46219, encoder.entities.normalizers.0.mean: 46213, encoder.entities.normalizers.0.scale: 46216,
    encoder.gains.0.weight: 44394, encoder.hyper.bases.bias: 43882, encoder.hyper.bases.weight: 27498,
    encoder.hyper.code.bias: 27482, encoder.hyper.code.weight: 27450, encoder.hyper.embedding.bias: 27418,
    encoder.hyper.embedding.weight: 22970, encoder.image_encoders.0.background.counts: 0, encoder.image_encoders.0.background.image: 46164,
    encoder.image_encoders.0.background.is_used: 46212, encoder.image_encoders.0.is_normalized: 46163,
    encoder.image_encoders.0.layers.0.bias: 434, encoder.image_encoders.0.layers.0.weight: 2, encoder.image_encoders.0.layers.2.bias: 5058,
    encoder.image_encoders.0.layers.2.weight: 450, encoder.image_encoders.0.layers.5.bias: 21474, encoder.image_encoders.0.layers.5.weight: 5090,
    encoder.normalizer.clip: 46162, encoder.normalizer.mean: 46156, encoder.normalizer.scale: 46159, log_deviations: 0,
    memory.embedding.bias: 45163, memory.embedding.weight: 44650, memory.from_input.bias: 45202, memory.from_input.weight: 45166,
    memory.from_output.weight: 45214}
  random: [torch]
  state:
    actor_optimizer:
      means: ['2', 16x3x3x3, '16', 32x16x3x3, '32', 128x128, '128', 8x3, '8', 8x131, 24x8, '24', 8x8,
        '8', 32x139, '32', 16x2, '16', 512x32, '512', 3x171, '3', 12x3, '12', 12x3, 5x174, '5', 5x5, '5']
      squares: ['2', 16x3x3x3, '16', 32x16x3x3, '32', 128x128, '128', 8x3, '8', 8x131, 24x8, '24', 8x8,
        '8', 32x139, '32', 16x2, '16', 512x32, '512', 3x171, '3', 12x3, '12', 12x3, 5x174, '5', 5x5, '5']
      steps: [scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar,
        scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar,
        scalar, scalar, scalar, scalar, scalar, scalar]
    critic:
      0.entities.attention.output.bias: '8'
      0.entities.attention.output.weight: 8x8
      0.entities.attention.queries_keys_values.bias: '24'
      0.entities.attention.queries_keys_values.weight: 24x8
      0.entities.context.weight: 8x131
      0.entities.embeddings.0.bias: '8'
      0.entities.embeddings.0.weight: 8x3
      0.entities.normalizers.0._extra_state:
        first_batches: []
        moments: 3x3
        range: {batches: int, highs: '0x3', huge_batches: '3', lows: '0x3'}
      0.entities.normalizers.0.clip: scalar
      0.entities.normalizers.0.mean: '3'
      0.entities.normalizers.0.scale: '3'
      0.gains.0.weight: 128x2
      0.hyper.bases.bias: '512'
      0.hyper.bases.weight: 512x32
      0.hyper.code.bias: '16'
      0.hyper.code.weight: 16x2
      0.hyper.embedding.bias: '32'
      0.hyper.embedding.weight: 32x139
      0.image_encoders.0.background.counts: 3x4x4
      0.image_encoders.0.background.image: 3x4x4
      0.image_encoders.0.background.is_used: scalar
      0.image_encoders.0.is_normalized: scalar
      0.image_encoders.0.layers.0.bias: '16'
      0.image_encoders.0.layers.0.weight: 16x3x3x3
      0.image_encoders.0.layers.2.bias: '32'
      0.image_encoders.0.layers.2.weight: 32x16x3x3
      0.image_encoders.0.layers.5.bias: '128'
      0.image_encoders.0.layers.5.weight: 128x128
      0.normalizer._extra_state:
        first_batches: []
        moments: 3x3
        range: {batches: int, highs: '0x3', huge_batches: '3', lows: '0x3'}
      0.normalizer.clip: scalar
      0.normalizer.mean: '3'
      0.normalizer.scale: '3'
      1.head.bias: '1'
      1.head.weight: 1x5
      1.layers.0.bias: '5'
      1.layers.0.weight: 5x174
    critic_optimizer:
      means: [16x3x3x3, '16', 32x16x3x3, '32', 128x128, '128', 8x3, '8', 8x131, 24x8, '24', 8x8, '8',
        32x139, '32', 16x2, '16', 512x32, '512', 5x174, '5', 1x5, '1']
      squares: [16x3x3x3, '16', 32x16x3x3, '32', 128x128, '128', 8x3, '8', 8x131, 24x8, '24', 8x8, '8',
        32x139, '32', 16x2, '16', 512x32, '512', 5x174, '5', 1x5, '1']
      steps: [scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar,
        scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar]
    episodes: int
    policy:
      actor.head.bias: '5'
      actor.head.weight: 5x5
      actor.layers.0.bias: '5'
      actor.layers.0.weight: 5x174
      encoder.entities.attention.output.bias: '8'
      encoder.entities.attention.output.weight: 8x8
      encoder.entities.attention.queries_keys_values.bias: '24'
      encoder.entities.attention.queries_keys_values.weight: 24x8
      encoder.entities.context.weight: 8x131
      encoder.entities.embeddings.0.bias: '8'
      encoder.entities.embeddings.0.weight: 8x3
      encoder.entities.normalizers.0._extra_state:
        first_batches: []
        moments: 3x3
        range: {batches: int, highs: '0x3', huge_batches: '3', lows: '0x3'}
      encoder.entities.normalizers.0.clip: scalar
      encoder.entities.normalizers.0.mean: '3'
      encoder.entities.normalizers.0.scale: '3'
      encoder.gains.0.weight: 128x2
      encoder.hyper.bases.bias: '512'
      encoder.hyper.bases.weight: 512x32
      encoder.hyper.code.bias: '16'
      encoder.hyper.code.weight: 16x2
      encoder.hyper.embedding.bias: '32'
      encoder.hyper.embedding.weight: 32x139
      encoder.image_encoders.0.background.counts: 3x4x4
      encoder.image_encoders.0.background.image: 3x4x4
      encoder.image_encoders.0.background.is_used: scalar
      encoder.image_encoders.0.is_normalized: scalar
      encoder.image_encoders.0.layers.0.bias: '16'
      encoder.image_encoders.0.layers.0.weight: 16x3x3x3
      encoder.image_encoders.0.layers.2.bias: '32'
      encoder.image_encoders.0.layers.2.weight: 32x16x3x3
      encoder.image_encoders.0.layers.5.bias: '128'
      encoder.image_encoders.0.layers.5.weight: 128x128
      encoder.normalizer._extra_state:
        first_batches: []
        moments: 3x3
        range: {batches: int, highs: '0x3', huge_batches: '3', lows: '0x3'}
      encoder.normalizer.clip: scalar
      encoder.normalizer.mean: '3'
      encoder.normalizer.scale: '3'
      log_deviations: '2'
      memory.embedding.bias: '3'
      memory.embedding.weight: 3x171
      memory.from_input.bias: '12'
      memory.from_input.weight: 12x3
      memory.from_output.weight: 12x3
    reward_history:
      period: {agents: int, endings: int, exchanges: int, logs: float, rewards: int, squares: float, steps: int}
      periods: []
    reward_scaler:
      clip: NoneType
      count: int
      enabled: bool
      factor: float
      goal: [float, int]
      range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      sum_of_squares: float
    transitions: int
    updates: int
ppo with a shared body:
  order in optimizers:
    actor_optimizer: [policy/log_deviations, policy/actor.layers.0.weight, policy/actor.layers.0.bias,
      policy/actor.head.weight, policy/actor.head.bias]
    critic_optimizer: [critic/weight, critic/bias]
  places in snapshots: {actor.head.bias: 37, actor.head.weight: 12, actor.layers.0.bias: 7, actor.layers.0.weight: 2,
    encoder.normalizer.clip: 45, encoder.normalizer.mean: 43, encoder.normalizer.scale: 44, log_deviations: 0}
  random: [torch]
  state:
    actor_optimizer:
      means: ['2', 5x1, '5', 5x5, '5']
      squares: ['2', 5x1, '5', 5x5, '5']
      steps: [scalar, scalar, scalar, scalar, scalar]
    critic: {bias: '1', weight: 1x5}
    critic_optimizer:
      means: [1x5, '1']
      squares: [1x5, '1']
      steps: [scalar, scalar]
    episodes: int
    policy:
      actor.head.bias: '5'
      actor.head.weight: 5x5
      actor.layers.0.bias: '5'
      actor.layers.0.weight: 5x1
      encoder.normalizer._extra_state:
        first_batches: []
        moments: 3x1
        range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      encoder.normalizer.clip: scalar
      encoder.normalizer.mean: '1'
      encoder.normalizer.scale: '1'
      log_deviations: '2'
    reward_history:
      period: {agents: int, endings: int, exchanges: int, logs: float, rewards: int, squares: float, steps: int}
      periods: []
    reward_scaler:
      clip: NoneType
      count: int
      enabled: bool
      factor: float
      goal: [float, int]
      range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      sum_of_squares: float
    transitions: int
    updates: int
ppo with signals and cloning:
  order in optimizers:
    actor_optimizer: [policy/actor.layers.0.weight, policy/actor.layers.0.bias, policy/actor.head.weight,
      policy/actor.head.bias]
    cloning: [policy/actor.layers.0.weight, policy/actor.layers.0.bias, policy/actor.head.weight, policy/actor.head.bias]
    critic_optimizer: [critic/1.layers.0.weight, critic/1.layers.0.bias, critic/1.head.weight, critic/1.head.bias]
    curiosity: [signals/curiosity/networks/features.head.weight, signals/curiosity/networks/features.head.bias,
      signals/curiosity/networks/inverse_model.layers.0.weight, signals/curiosity/networks/inverse_model.layers.0.bias,
      signals/curiosity/networks/inverse_model.head.weight, signals/curiosity/networks/inverse_model.head.bias,
      signals/curiosity/networks/forward_model.layers.0.weight, signals/curiosity/networks/forward_model.layers.0.bias,
      signals/curiosity/networks/forward_model.head.weight, signals/curiosity/networks/forward_model.head.bias]
    gail: [signals/gail/networks/discriminator.layers.0.weight, signals/gail/networks/discriminator.layers.0.bias,
      signals/gail/networks/discriminator.head.weight, signals/gail/networks/discriminator.head.bias,
      signals/gail/networks/code_reader.weight, signals/gail/networks/code_reader.bias]
    rnd: [signals/rnd/networks/predictor.layers.0.weight, signals/rnd/networks/predictor.layers.0.bias,
      signals/rnd/networks/predictor.head.weight, signals/rnd/networks/predictor.head.bias]
  places in snapshots: {actor.head.bias: 25, actor.head.weight: 10, actor.layers.0.bias: 5, actor.layers.0.weight: 0,
    encoder.normalizer.clip: 31, encoder.normalizer.mean: 29, encoder.normalizer.scale: 30}
  random: [torch]
  state:
    actor_optimizer:
      means: [5x1, '5', 3x5, '3']
      squares: [5x1, '5', 3x5, '3']
      steps: [scalar, scalar, scalar, scalar]
    cloning:
      means: [5x1, '5', 3x5, '3']
      squares: [5x1, '5', 3x5, '3']
      steps: [scalar, scalar, scalar, scalar]
    critic:
      0.normalizer._extra_state:
        first_batches: []
        moments: 3x1
        range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      0.normalizer.clip: scalar
      0.normalizer.mean: '1'
      0.normalizer.scale: '1'
      1.head.bias: '1'
      1.head.weight: 1x5
      1.layers.0.bias: '5'
      1.layers.0.weight: 5x1
    critic_optimizer:
      means: [5x1, '5', 1x5, '1']
      squares: [5x1, '5', 1x5, '1']
      steps: [scalar, scalar, scalar, scalar]
    episodes: int
    policy:
      actor.head.bias: '3'
      actor.head.weight: 3x5
      actor.layers.0.bias: '5'
      actor.layers.0.weight: 5x1
      encoder.normalizer._extra_state:
        first_batches: []
        moments: 3x1
        range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      encoder.normalizer.clip: scalar
      encoder.normalizer.mean: '1'
      encoder.normalizer.scale: '1'
      log_deviations: '0'
    reward_history:
      period: {agents: int, endings: int, exchanges: int, logs: float, rewards: int, squares: float, steps: int}
      periods: []
    reward_scaler:
      clip: NoneType
      count: int
      enabled: bool
      factor: float
      goal: [float, int]
      range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      sum_of_squares: float
    signals:
      curiosity:
        moments: [float, float, float]
        networks:
          encoder.normalizer._extra_state:
            first_batches: []
            moments: 3x1
            range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
          encoder.normalizer.clip: scalar
          encoder.normalizer.mean: '1'
          encoder.normalizer.scale: '1'
          features.head.bias: '4'
          features.head.weight: 4x1
          forward_model.head.bias: '4'
          forward_model.head.weight: 4x4
          forward_model.layers.0.bias: '4'
          forward_model.layers.0.weight: 4x7
          inverse_model.head.bias: '3'
          inverse_model.head.weight: 3x4
          inverse_model.layers.0.bias: '4'
          inverse_model.layers.0.weight: 4x8
        optimizer:
          means: [4x1, '4', 4x8, '4', 3x4, '3', 4x7, '4', 4x4, '4']
          squares: [4x1, '4', 4x8, '4', 3x4, '3', 4x7, '4', 4x4, '4']
          steps: [scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar]
        structure: str
      gail:
        moments: [float, float, float]
        networks:
          beta: scalar
          code_reader.bias: '1'
          code_reader.weight: 1x4
          discriminator.head.bias: '8'
          discriminator.head.weight: 8x4
          discriminator.layers.0.bias: '4'
          discriminator.layers.0.weight: 4x1
          encoder.normalizer._extra_state:
            first_batches: []
            moments: 3x1
            range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
          encoder.normalizer.clip: scalar
          encoder.normalizer.mean: '1'
          encoder.normalizer.scale: '1'
        optimizer:
          means: [4x1, '4', 8x4, '8', 1x4, '1']
          squares: [4x1, '4', 8x4, '8', 1x4, '1']
          steps: [scalar, scalar, scalar, scalar, scalar, scalar]
        structure: str
      rnd:
        moments: [float, float, float]
        networks:
          encoder.normalizer._extra_state:
            first_batches: []
            moments: 3x1
            range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
          encoder.normalizer.clip: scalar
          encoder.normalizer.mean: '1'
          encoder.normalizer.scale: '1'
          predictor.head.bias: '4'
          predictor.head.weight: 4x4
          predictor.layers.0.bias: '4'
          predictor.layers.0.weight: 4x1
          target.head.bias: '4'
          target.head.weight: 4x4
          target.layers.0.bias: '4'
          target.layers.0.weight: 4x1
        optimizer:
          means: [4x1, '4', 4x4, '4']
          squares: [4x1, '4', 4x4, '4']
          steps: [scalar, scalar, scalar, scalar]
        structure: str
    transitions: int
    updates: int
sac:
  order in optimizers:
    actor_optimizer: [policy/actor.layers.0.weight, policy/actor.layers.0.bias, policy/actor.head.weight,
      policy/actor.head.bias]
    critic_optimizer: [critics/layers.0.weight, critics/layers.0.bias, critics/layers.1.weight, critics/layers.1.bias]
    temperature_optimizer: [log_temperatures/Continuous, log_temperatures/Discrete]
  places in snapshots: {actor.head.bias: 45, actor.head.weight: 10, actor.layers.0.bias: 5, actor.layers.0.weight: 0,
    encoder.normalizer.clip: 55, encoder.normalizer.mean: 53, encoder.normalizer.scale: 54}
  random: [replay, torch, warmup]
  state:
    actor_optimizer:
      means: [5x1, '5', 7x5, '7']
      squares: [5x1, '5', 7x5, '7']
      steps: [scalar, scalar, scalar, scalar]
    critic_optimizer:
      means: [2x3x5, 2x1x5, 2x5x3, 2x1x3]
      squares: [2x3x5, 2x1x5, 2x5x3, 2x1x3]
      steps: [scalar, scalar, scalar, scalar]
    critics: {layers.0.bias: 2x1x5, layers.0.weight: 2x3x5, layers.1.bias: 2x1x3, layers.1.weight: 2x5x3}
    episodes: int
    log_temperatures: {Continuous: scalar, Discrete: scalar}
    policy:
      actor.head.bias: '7'
      actor.head.weight: 7x5
      actor.layers.0.bias: '5'
      actor.layers.0.weight: 5x1
      encoder.normalizer._extra_state:
        first_batches: []
        moments: 3x1
        range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      encoder.normalizer.clip: scalar
      encoder.normalizer.mean: '1'
      encoder.normalizer.scale: '1'
    reward_history:
      period: {agents: int, endings: int, exchanges: int, logs: float, rewards: int, squares: float, steps: int}
      periods: []
    reward_scaler:
      clip: NoneType
      count: int
      enabled: bool
      factor: float
      goal: [float, int]
      range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      sum_of_squares: float
    schedule: {owed: float, transitions: int}
    target:
      network: {layers.0.bias: 2x1x5, layers.0.weight: 2x3x5, layers.1.bias: 2x1x3, layers.1.weight: 2x5x3}
      steps: int
    temperature_optimizer:
      means: [scalar, scalar]
      squares: [scalar, scalar]
      steps: [scalar, scalar]
    transitions: int
    updates: int
sac with a value network:
  order in optimizers:
    actor_optimizer: [policy/actor.layers.0.weight, policy/actor.layers.0.bias, policy/actor.head.weight,
      policy/actor.head.bias]
    critic_optimizer: [critics/layers.0.weight, critics/layers.0.bias, critics/layers.1.weight, critics/layers.1.bias,
      policy/encoder.image_encoders.0.layers.1.weight, policy/encoder.image_encoders.0.layers.1.bias,
      policy/memory.embedding.weight, policy/memory.embedding.bias, policy/memory.from_input.weight, policy/memory.from_input.bias,
      policy/memory.from_output.weight]
    temperature_optimizer: [log_temperatures/Continuous]
    value_optimizer: [value/layers.0.weight, value/layers.0.bias, value/layers.1.weight, value/layers.1.bias]
  places in snapshots: {actor.head.bias: 7423, actor.head.weight: 7403, actor.layers.0.bias: 7398, actor.layers.0.weight: 6743,
    encoder.image_encoders.0.background.counts: 0, encoder.image_encoders.0.background.image: 7430, encoder.image_encoders.0.background.is_used: 7478,
    encoder.image_encoders.0.is_normalized: 7429, encoder.image_encoders.0.layers.1.bias: 6144, encoder.image_encoders.0.layers.1.weight: 0,
    encoder.normalizer.clip: 7428, memory.embedding.bias: 6656, memory.embedding.weight: 6272, memory.from_input.bias: 6695,
    memory.from_input.weight: 6659, memory.from_output.weight: 6707}
  random: [replay, torch, warmup]
  state:
    actor_optimizer:
      means: [5x131, '5', 4x5, '4']
      squares: [5x131, '5', 4x5, '4']
      steps: [scalar, scalar, scalar, scalar]
    critic_optimizer:
      means: [2x133x5, 2x1x5, 2x5x1, 2x1x1, 128x48, '128', 3x128, '3', 12x3, '12', 12x3]
      squares: [2x133x5, 2x1x5, 2x5x1, 2x1x1, 128x48, '128', 3x128, '3', 12x3, '12', 12x3]
      steps: [scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar]
    critics: {layers.0.bias: 2x1x5, layers.0.weight: 2x133x5, layers.1.bias: 2x1x1, layers.1.weight: 2x5x1}
    episodes: int
    log_temperatures: {Continuous: scalar}
    policy:
      actor.head.bias: '4'
      actor.head.weight: 4x5
      actor.layers.0.bias: '5'
      actor.layers.0.weight: 5x131
      encoder.image_encoders.0.background.counts: 3x4x4
      encoder.image_encoders.0.background.image: 3x4x4
      encoder.image_encoders.0.background.is_used: scalar
      encoder.image_encoders.0.is_normalized: scalar
      encoder.image_encoders.0.layers.1.bias: '128'
      encoder.image_encoders.0.layers.1.weight: 128x48
      encoder.normalizer._extra_state:
        first_batches: []
        moments: 3x0
        range: {batches: int, highs: '0x0', huge_batches: '0', lows: '0x0'}
      encoder.normalizer.clip: scalar
      encoder.normalizer.mean: '0'
      encoder.normalizer.scale: '0'
      memory.embedding.bias: '3'
      memory.embedding.weight: 3x128
      memory.from_input.bias: '12'
      memory.from_input.weight: 12x3
      memory.from_output.weight: 12x3
    reward_history:
      period: {agents: int, endings: int, exchanges: int, logs: float, rewards: int, squares: float, steps: int}
      periods: []
    reward_scaler:
      clip: NoneType
      count: int
      enabled: bool
      factor: float
      goal: [float, int]
      range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      sum_of_squares: float
    schedule: {owed: float, transitions: int}
    target:
      network: {layers.0.bias: 1x1x5, layers.0.weight: 1x131x5, layers.1.bias: 1x1x1, layers.1.weight: 1x5x1}
      steps: int
    temperature_optimizer:
      means: [scalar]
      squares: [scalar]
      steps: [scalar]
    transitions: int
    updates: int
    value: {layers.0.bias: 1x1x5, layers.0.weight: 1x131x5, layers.1.bias: 1x1x1, layers.1.weight: 1x5x1}
    value_optimizer:
      means: [1x131x5, 1x1x5, 1x5x1, 1x1x1]
      squares: [1x131x5, 1x1x5, 1x5x1, 1x1x1]
      steps: [scalar, scalar, scalar, scalar]
td3:
  order in optimizers:
    actor_optimizer: [policy/actor.layers.0.weight, policy/actor.layers.0.bias, policy/actor.head.weight,
      policy/actor.head.bias]
    critic_optimizer: [critics/layers.0.weight, critics/layers.0.bias, critics/layers.1.weight, critics/layers.1.bias]
  places in snapshots: {actor.head.bias: 20, actor.head.weight: 10, actor.layers.0.bias: 5, actor.layers.0.weight: 0,
    encoder.normalizer.clip: 25, encoder.normalizer.mean: 23, encoder.normalizer.scale: 24}
  random: [noise, replay, torch, warmup]
  state:
    actor_optimizer:
      means: [5x1, '5', 2x5, '2']
      squares: [5x1, '5', 2x5, '2']
      steps: [scalar, scalar, scalar, scalar]
    critic_optimizer:
      means: [2x3x5, 2x1x5, 2x5x1, 2x1x1]
      squares: [2x3x5, 2x1x5, 2x5x1, 2x1x1]
      steps: [scalar, scalar, scalar, scalar]
    critics: {layers.0.bias: 2x1x5, layers.0.weight: 2x3x5, layers.1.bias: 2x1x1, layers.1.weight: 2x5x1}
    episodes: int
    policy:
      actor.head.bias: '2'
      actor.head.weight: 2x5
      actor.layers.0.bias: '5'
      actor.layers.0.weight: 5x1
      encoder.normalizer._extra_state:
        first_batches: []
        moments: 3x1
        range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      encoder.normalizer.clip: scalar
      encoder.normalizer.mean: '1'
      encoder.normalizer.scale: '1'
    reward_history:
      period: {agents: int, endings: int, exchanges: int, logs: float, rewards: int, squares: float, steps: int}
      periods: []
    reward_scaler:
      clip: NoneType
      count: int
      enabled: bool
      factor: float
      goal: [float, int]
      range: {batches: int, highs: '0x1', huge_batches: '1', lows: '0x1'}
      sum_of_squares: float
    schedule: {owed: float, transitions: int}
    target_actor:
      network: {head.bias: '2', head.weight: 2x5, layers.0.bias: '5', layers.0.weight: 5x1}
      steps: int
    target_critics:
      network: {layers.0.bias: 2x1x5, layers.0.weight: 2x3x5, layers.1.bias: 2x1x1, layers.1.weight: 2x5x1}
      steps: int
    transitions: int
    updates: int
softq:
  state:
    transitions: int
    episodes: int
    updates: int
    policy:
      temperature: scalar
      encoder.normalizer.mean: '0'
      encoder.normalizer.scale: '0'
      encoder.normalizer.clip: scalar
      encoder.normalizer._extra_state:
        range: {batches: int, lows: '0x0', highs: '0x0', huge_batches: '0'}
        moments: 3x0
        first_batches: []
      encoder.image_encoders.0.background.image: 3x4x4
      encoder.image_encoders.0.background.counts: 3x4x4
      encoder.image_encoders.0.background.is_used: scalar
      encoder.image_encoders.0.patches.weight: 16x3x1x1
      encoder.image_encoders.0.patches.bias: '16'
      encoder.image_encoders.0.mixing.weight: 16x16x3x3
      encoder.image_encoders.0.mixing.bias: '16'
      encoder.image_encoders.0.map_layers.2.weight: 64x256
      encoder.image_encoders.0.map_layers.2.bias: '64'
      memory.embedding.weight: 3x96
      memory.embedding.bias: '3'
      memory.from_input.weight: 12x3
      memory.from_input.bias: '12'
      memory.from_output.weight: 12x3
      actor.layers.0.weight: 5x99
      actor.layers.0.bias: '5'
      actor.head.weight: 3x5
      actor.head.bias: '3'
    target:
      network:
        temperature: scalar
        encoder.normalizer.mean: '0'
        encoder.normalizer.scale: '0'
        encoder.normalizer.clip: scalar
        encoder.normalizer._extra_state:
          range: {batches: int, lows: '0x0', highs: '0x0', huge_batches: '0'}
          moments: 3x0
          first_batches: []
        encoder.image_encoders.0.background.image: 3x4x4
        encoder.image_encoders.0.background.counts: 3x4x4
        encoder.image_encoders.0.background.is_used: scalar
        encoder.image_encoders.0.patches.weight: 16x3x1x1
        encoder.image_encoders.0.patches.bias: '16'
        encoder.image_encoders.0.mixing.weight: 16x16x3x3
        encoder.image_encoders.0.mixing.bias: '16'
        encoder.image_encoders.0.map_layers.2.weight: 64x256
        encoder.image_encoders.0.map_layers.2.bias: '64'
        memory.embedding.weight: 3x96
        memory.embedding.bias: '3'
        memory.from_input.weight: 12x3
        memory.from_input.bias: '12'
        memory.from_output.weight: 12x3
        actor.layers.0.weight: 5x99
        actor.layers.0.bias: '5'
        actor.head.weight: 3x5
        actor.head.bias: '3'
      steps: int
    reward_scaler:
      count: int
      sum_of_squares: float
      range: {batches: int, lows: '0x1', highs: '0x1', huge_batches: '1'}
      goal: [float, int]
      enabled: bool
      factor: float
      clip: NoneType
    reward_history:
      periods: []
      period: {exchanges: int, steps: int, endings: int, agents: int, rewards: int, logs: float, squares: float}
    optimizer:
      means: [16x3x1x1, '16', 16x16x3x3, '16', 64x256, '64', 3x96, '3', 12x3, '12', 12x3, 5x99, '5', 3x5,
        '3']
      squares: [16x3x1x1, '16', 16x16x3x3, '16', 64x256, '64', 3x96, '3', 12x3, '12', 12x3, 5x99, '5',
        3x5, '3']
      steps: [scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar, scalar,
        scalar, scalar, scalar, scalar]
    schedule: {transitions: int, owed: float}
  random: [noise, replay, torch, warmup]
  order in optimizers:
    optimizer: [policy/encoder.image_encoders.0.patches.weight, policy/encoder.image_encoders.0.patches.bias,
      policy/encoder.image_encoders.0.mixing.weight, policy/encoder.image_encoders.0.mixing.bias, policy/encoder.image_encoders.0.map_layers.2.weight,
      policy/encoder.image_encoders.0.map_layers.2.bias, policy/memory.embedding.weight, policy/memory.embedding.bias,
      policy/memory.from_input.weight, policy/memory.from_input.bias, policy/memory.from_output.weight,
      policy/actor.layers.0.weight, policy/actor.layers.0.bias, policy/actor.head.weight, policy/actor.head.bias]
  places in snapshots: {temperature: 19725, encoder.normalizer.clip: 19726, encoder.image_encoders.0.background.image: 19759,
    encoder.image_encoders.0.background.counts: 0, encoder.image_encoders.0.background.is_used: 19807,
    encoder.image_encoders.0.patches.weight: 0, encoder.image_encoders.0.patches.bias: 48, encoder.image_encoders.0.mixing.weight: 64,
    encoder.image_encoders.0.mixing.bias: 2368, encoder.image_encoders.0.map_layers.2.weight: 2384, encoder.image_encoders.0.map_layers.2.bias: 18768,
    memory.embedding.weight: 18832, memory.embedding.bias: 19120, memory.from_input.weight: 19123, memory.from_input.bias: 19159,
    memory.from_output.weight: 19171, actor.layers.0.weight: 19207, actor.layers.0.bias: 19702, actor.head.weight: 19707,
    actor.head.bias: 19722}
