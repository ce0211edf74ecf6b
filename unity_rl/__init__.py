"""Train Unity ML-Agents builds."""

from unity_rl import schemas

__version__ = "0.1.0"

schemas.install()
