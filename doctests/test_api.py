"""docs/api.md has every public name, with its real signature."""

import inspect
import re
from operator import attrgetter

import pytest

import gpuenc as ge
from doctests.pages import ROOT

PAGE = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
ROWS = dict(re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", PAGE, re.MULTILINE))


def public_names():
    for name in ge.__all__:
        module = getattr(ge, name)
        if not inspect.ismodule(module):
            yield name
            continue
        for member, value in vars(module).items():
            if not member.startswith("_") and getattr(value, "__module__", "").startswith(module.__name__):
                yield f"{name}.{member}"


def signature_of(name):
    """As the page writes it: without annotations or `self`, and with double quotes."""
    parameters = inspect.signature(attrgetter(name)(ge)).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain)).replace("'", '"')


def test_every_public_name_has_a_row():
    assert not set(public_names()) - set(ROWS)


@pytest.mark.parametrize("name", ROWS)
def test_a_row_has_the_real_signature(name):
    value = attrgetter(name)(ge)
    is_warning = inspect.isclass(value) and issubclass(value, Warning)
    assert ROWS[name] == (signature_of(name) if callable(value) and not is_warning else "")
