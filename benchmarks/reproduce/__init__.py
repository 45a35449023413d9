"""The papers' comparisons, rerun through gpuenc's public estimators. docs/papers.md holds the results."""
