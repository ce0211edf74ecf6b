# For your own scene: add --env. It chooses each behaviour's algorithm, network and update rate
# from what the scene is like, and says why. docs/auto.md has the rules.
max_steps: 1_000_000

algorithm:
  name: auto
