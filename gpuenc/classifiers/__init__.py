"""Classifiers of encoded vectors."""
