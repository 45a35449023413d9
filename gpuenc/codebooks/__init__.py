"""Models that are fitted on rows: PCA, k-means and Gaussian mixtures."""
