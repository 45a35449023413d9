"""Time gpuenc against its peers: see `python -m benchmarks --help`."""
