"""One function for each table of ``speed.py``. Each returns its rows, the header first."""
