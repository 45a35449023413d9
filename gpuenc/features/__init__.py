"""Images to `Descriptors`."""
