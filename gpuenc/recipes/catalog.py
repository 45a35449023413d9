"""Finding a recipe's file, by name or by path."""

from pathlib import Path

MAX_BYTES = 1_000_000


def shipped_recipes() -> dict[str, Path]:
    paths = Path(__file__).parent.glob("*.toml")
    return {path.stem: path for path in sorted(paths, key=lambda path: path.stem)}


def find_recipe(name: str) -> Path:
    shipped = shipped_recipes()
    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise ValueError(f"there is no recipe {name!r}; give a TOML file or one of {', '.join(shipped)}")
    return path


def recipe_text(name: str) -> str:
    path = find_recipe(name)
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{name} is not a recipe: it has more than {MAX_BYTES:,} bytes")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"recipe {name}: it is not UTF-8 text; save it with that encoding") from error


def recipe_summary(name: str) -> str:
    """The comment on a shipped recipe's first line."""
    return recipe_text(name).partition("\n")[0].removeprefix("# ")
