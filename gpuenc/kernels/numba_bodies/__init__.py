"""The Numba bodies: the default for float32 on a CPU."""
