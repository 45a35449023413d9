"""The errors and warnings that callers may want to tell apart."""


class ItemError(ValueError):
    """One item of a collection cannot be used. The others may be fine."""

    def __init__(self, item: object, reason: str) -> None:
        super().__init__(item, reason)  # pickle rebuilds an exception from these arguments
        self.item = item
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.item}: {self.reason}"


class SmallImageWarning(UserWarning):
    """Some images were too small for any descriptor, so their vectors are zero."""
