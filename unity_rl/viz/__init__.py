"""Pictures of a policy at play, and plots of its training."""
