"""The page that `gpuenc evaluate --report` writes."""
