"""Every setting, declared once, and the reading of config files."""
