"""From an environment's steps to transitions, and their storage."""
