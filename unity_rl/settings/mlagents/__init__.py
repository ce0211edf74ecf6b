"""Reading the config files of ``mlagents-learn`` as our settings."""
