"""Finding a recipe's file, by name or by path."""

from pathlib import Path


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
    return find_recipe(name).read_text(encoding="utf-8-sig")


def recipe_summary(name: str) -> str:
    """The comment on a shipped recipe's first line."""
    return recipe_text(name).partition("\n")[0].removeprefix("# ")
