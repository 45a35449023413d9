import matplotlib

matplotlib.use("agg")  # the examples' figures must not look for a screen
