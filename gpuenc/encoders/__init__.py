"""Sets of descriptors to fixed-length vectors, one file a method."""
