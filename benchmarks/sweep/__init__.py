"""Time the public interface on awkward sizes, each call beside its peers, and rank the gaps."""
