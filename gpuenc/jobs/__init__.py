"""Whole jobs, from a data set to a result."""
