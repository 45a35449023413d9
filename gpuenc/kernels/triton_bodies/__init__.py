"""The Triton bodies: for float32 on NVIDIA GPUs.

No kernel uses floating-point atomics, so every result repeats bit for bit.
"""
