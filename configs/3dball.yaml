# The stand-in 3DBall, until 100 episodes average 90. Settings left out are those of ppo.yaml.
format_version: 1
env: standin:3dball
target_return: 90

algorithm:
  name: ppo
  hidden_sizes: [64, 64]
