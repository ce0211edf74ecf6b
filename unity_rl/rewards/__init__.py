"""Rewards that are learned, and added to those of the scene. One to a file."""
