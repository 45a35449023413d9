"""Each page's examples run from top to bottom, in a folder and with variables of that page's own."""

import re
import shlex
import shutil
from contextlib import chdir
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import pytest

import gpuenc as ge
from doctests.pages import PAGES, name_of, tokens_of
from doctests.props import run_command, write_props
from gpuenc.recipes.recipe import load_recipe

# The only examples that do not run are commands that match one of these. pytest lists each as skipped.
NOT_RUN = {
    r"--ray\b": "needs a Ray cluster",
    r"^srun ": "needs Slurm",
    r"\btorchrun ": "needs several GPUs",
    r"(?i)scene-?15|caltech-?101|\bpython -m benchmarks": "needs a public data set, or is a benchmark",
    r"^(make|pip|python3\.14 -m venv) ": "installs or tests the package",
}
NOT_CODE = ("", "csv", "text")


class Example(NamedTuple):
    page: Path
    line: int
    language: str
    text: str  # one shell command, or a whole block of another language

    @property
    def place(self):
        return f"{name_of(self.page)}:{self.line}"

    @property
    def why_not_run(self):
        reasons = [reason for pattern, reason in NOT_RUN.items() if re.search(pattern, self.text)]
        return reasons[0] if self.language == "sh" and reasons else None


def examples_of(page):
    for block in tokens_of(page):
        if block.type != "fence":
            continue
        first = block.map[0] + 2
        if block.info != "sh":
            yield Example(page, first, block.info, block.content)
            continue
        for command in re.finditer(r"^[^#\n](?:\\\n|.)*", block.content, re.MULTILINE):
            line = first + block.content.count("\n", 0, command.start())
            yield Example(page, line, "sh", command[0].replace("\\\n", ""))


def run(example, variables):
    match example.language:
        case "python":
            source = "\n" * (example.line - 1) + example.text  # so that a traceback shows the page's line
            exec(compile(source, example.page, "exec"), variables)
        case "sh":
            program, *arguments = shlex.split(example.text, comments=True)
            assert program == "gpuenc", f"{example.place}: neither a gpuenc command nor in NOT_RUN"
            run_command(*arguments)
        case "toml":
            Path("recipe.toml").write_text(example.text, encoding="utf-8")
            load_recipe("recipe.toml")
        case language:
            assert language in NOT_CODE, f"{example.place}: {language} blocks cannot be run"
            assert not re.search(r"^gpuenc |\bge\.", example.text, re.MULTILINE), (
                f"{example.place}: mark the block as sh or python"
            )


EXAMPLES = [example for page in PAGES for example in examples_of(page)]


@pytest.fixture(scope="module")
def props(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("props")):
        return folder, write_props()


@pytest.mark.parametrize("page", dict.fromkeys(example.page for example in EXAMPLES), ids=name_of)
def test_page(page, props, tmp_path, monkeypatch):
    folder, variables = props
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "scratch"))
    variables = deepcopy(variables) | {"ge": ge}
    for example in EXAMPLES:
        if example.page == page and not example.why_not_run:
            print(example.place)
            run(example, variables)


@pytest.mark.parametrize("example", [e for e in EXAMPLES if e.why_not_run], ids=lambda e: e.place)
def test_command_that_cannot_run_here(example):
    pytest.skip(f"{example.place} {example.why_not_run}")
