"""A recipe's tables: reading them, writing out their short forms, and overriding their values."""

import csv
import inspect
import re
import tomllib
import warnings
from typing import Any

import gpuenc
from gpuenc.io.schema import CLASS_NAMES
from gpuenc.recipes.catalog import shipped_recipes

type Table = dict[str, Any]

LATER_STEPS = ("reduce", "classifier")
NONES = ("none", "None")  # TOML has no null

_PCAS = ("pca", "reduce")
_ESTIMATORS = ("features", "encoder", *_PCAS, "classifier")


def parse(text: str) -> Table:
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1] if found else text.rstrip().rpartition("\n")[2]
        # Escapes show the curly quotes and odd spaces that word processors put in.
        raise ValueError(f"{error}: {line[:100]!a}") from error
    if not table:
        raise ValueError("it holds no settings")
    return table


def expanded(table: Table) -> Table:
    """The table of an image encoder, with its short forms and the recipes that its parts name written out."""
    table = {key: _estimator(key, value) if key in _ESTIMATORS else value for key, value in table.items()}
    if isinstance(table.get("parts"), list):
        table["parts"] = [_part(part) for part in table["parts"]]
    return table


def override(settings: Table, assignment: str) -> Table:
    """The expanded `settings` after an assignment such as "parts.0.encoder.n_components=64"."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not (key and equals):
        raise ValueError(f"--set takes key=value, not {assignment!r}")
    try:
        path = next(csv.reader([key], delimiter=".", skipinitialspace=True))  # "a.b" in quotes is one name
        return expanded(_set(settings, "the recipe", path, _value(text)))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot set {key}: {error}") from error


def _estimator(key: str, value: Any) -> Any:
    if value in CLASS_NAMES:
        return {"class": value}
    if key == "reduce" and isinstance(value, int):
        value = {"n_components": value}
    if key == "parts" and isinstance(value, list):  # of fused features
        return [_estimator("features", part) for part in value]
    if not isinstance(value, dict):
        return value
    inner = {name: _estimator(name, value[name]) for name in ("encoder", "parts") if name in value}
    return ({"class": "PCA"} if key in _PCAS else {}) | value | inner


def _part(part: Any) -> Any:
    if isinstance(part, str):
        part = {"recipe": part}
    if not isinstance(part, dict):
        return part
    own, named = expanded({key: value for key, value in part.items() if key != "recipe"}), {}
    if "recipe" in part:
        shipped = shipped_recipes()
        if part["recipe"] not in list(shipped):
            raise ValueError(f"a part can name one of {', '.join(shipped)}, not {part['recipe']!r}")
        named = expanded(parse(shipped[part["recipe"]].read_text(encoding="utf-8")))
    return _merged({key: value for key, value in named.items() if key not in LATER_STEPS}, own)


def _merged(table: Table, changes: Table) -> Table:
    """`table` with `changes` in place of its values. An estimator keeps the settings that are not named."""
    if "class" in changes:
        table = _for_class(table, changes["class"])
    for key, value in changes.items():
        old = _opened(key, table.get(key))
        is_estimator = isinstance(value, dict) and isinstance(old, dict) and "class" in old
        table = {**table, key: _merged(old, value) if is_estimator else value}
    return table


def _for_class(table: Table, kind: Any) -> Table:
    """`table` without the settings that only its former class takes."""
    old, new = parameters_of(table.get("class")), parameters_of(kind)
    lost = [key for key in table if new and key in old and key not in new]
    if lost:
        listed = ", ".join(f"{key} = {table[key]}" for key in lost)
        warnings.warn(f"{kind} does not take these settings, so they are left out: {listed}", stacklevel=2)
    return {key: value for key, value in table.items() if key not in lost}


def parameters_of(kind: Any) -> list[str]:
    known = kind in CLASS_NAMES and hasattr(gpuenc, kind)
    return list(inspect.signature(getattr(gpuenc, kind)).parameters) if known else []


def _opened(key: str, value: Any) -> Any:
    """The table that a short form stands for, so that one of its values can be set."""
    return {"class": "PCA", "n_components": value} if key in _PCAS and isinstance(value, int) else value


def _set(holder: Any, name: str, path: list[str], value: Any) -> Any:
    """A copy of the table or list `holder`, which is called `name`, with `value` at `path`."""
    key, *rest = path
    if isinstance(holder, list):
        places = [str(place) for place in range(len(holder))]
        if key not in (*places, "*"):
            raise ValueError(f"{name} is a list, so give one of {', '.join([*places, '*'])}, not {key!r}")
        return [
            _replaced(old, f"{name}.{place}", rest, value) if key in (place, "*") else old
            for place, old in zip(places, holder, strict=True)
        ]
    if not isinstance(holder, dict):
        raise ValueError(f"{name} is {holder!r}, not a table")
    if path == ["recipe"] and name.startswith("parts."):
        return {"recipe": value}
    if path == ["class"] and "class" in holder:
        holder = _for_class(holder, value)
    return {**holder, key: _replaced(_opened(key, holder.get(key)), key, rest, value)}


def _replaced(old: Any, name: str, path: list[str], value: Any) -> Any:
    if path:
        return _set({} if old is None or old in NONES else old, name, path, value)
    if isinstance(old, dict) and "class" in old and isinstance(value, dict) and "class" not in value:
        return _merged(old, value)
    return value


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError as error:
        if text.startswith(("[", "{")):
            example = """'encoder={class="VLAD", pyramid=[[1, 1], [2, 2]]}'"""
            raise ValueError(
                f"{text} is not TOML; quote it and the text inside it, as in {example}"
            ) from error
        # A word whose quotes the shell took, or Python's spelling of a flag.
        return {"True": True, "False": False}.get(text, text)
