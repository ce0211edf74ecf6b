"""Every setting, declared once (see fields.py), and the loading of configs (see loading.py)."""
