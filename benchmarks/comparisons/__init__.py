"""The tables of ``speed.py``, each a function that returns its rows, and the parts of the races."""
