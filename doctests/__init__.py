"""Checks of the manual and the notebooks, which `make examples` runs."""
