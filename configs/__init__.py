"""Presets, installed as ``unity_rl.configs``."""
