"""Where experience waits to be learned from: the rollout buffer, and replay."""
