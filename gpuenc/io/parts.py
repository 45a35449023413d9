"""What people call the parts of a fixed split."""

TRAIN, VALIDATION, TEST = "train", "validation", "test"

_PARTS = {
    **dict.fromkeys(("train", "training", "trainval"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


def part_named(name: str) -> str | None:
    return _PARTS.get(name.casefold())
