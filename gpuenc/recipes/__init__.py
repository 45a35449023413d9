"""Recipes: small TOML files that name an encoder, a classifier and their settings."""
