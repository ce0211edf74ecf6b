"""The ``unity-rl`` command."""
