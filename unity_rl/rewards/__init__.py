"""The rewards that are learned from: the scene's, scaled, and those of reward signals."""
