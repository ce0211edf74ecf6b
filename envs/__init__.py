"""Stand-in players, installed as ``unity_rl.envs``. They imitate Unity; they are not Unity."""
