"""Saving and loading a model, and each command on so little data that it is mostly start-up."""

import pickle
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.case import OURS, Job
from benchmarks.cases import pipeline
from benchmarks.sweep.corpus import Corpus
from benchmarks.sweep.probe import Probe, one_call

SMALL = "--set encoder.n_components=16 --set n_samples=10000"
COMMANDS = (
    "--help",
    "recipes",
    "info",
    "demo",
    f"evaluate photos {SMALL}",
    f"fit photos -o model {SMALL}",
    "predict model photos",
    "encode model photos -o vectors.npy",
    "search model vectors.npy photos/0/0.jpg",
)
PICTURES = 8


def stored(action: str, data: pipeline.Input, device: str) -> Job:
    import gpuenc as ge

    load = partial(ge.load, data.model, device=device)
    return one_call(load if action == "load" else partial(ge.save, load(), data.model.with_name("copy")))


def pickled(action: str, data: pipeline.Input, device: str) -> Job:
    """The same model by `pickle`, which checks nothing and does not wait for the disk."""
    import gpuenc as ge

    model, path = ge.load(data.model, device=device), data.model.with_name("pickled")
    path.write_bytes(pickle.dumps(model))
    if action == "load":
        return one_call(lambda: pickle.loads(path.read_bytes()))
    return one_call(lambda: path.write_bytes(pickle.dumps(model)))


def python(arguments: list[str], folder: Path, device: str) -> Job:
    command = [sys.executable, *(argument.replace("DEVICE", device) for argument in arguments)]
    return one_call(partial(subprocess.run, command, cwd=folder, check=True, capture_output=True))


def _model(corpus: Corpus) -> pipeline.Input:
    return pipeline.input_for(corpus.source)


def _workplace(corpus: Corpus) -> Path:
    """A folder with two classes of pictures, and the model and vectors that the commands make of them."""
    if not (folder := corpus.source.folder / "commands").exists():
        for number, path in enumerate(corpus.source.paths(PICTURES)):
            (target := folder / f"photos/{number % 2}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        for command in COMMANDS:
            if " -o " in command:
                python(["-m", "gpuenc", *command.split()], folder, corpus.source.device).run()
    return folder


def probes() -> Iterator[Probe]:
    for action in ("save", "load"):
        contenders = {OURS: partial(stored, action), "pickle": partial(pickled, action)}
        yield Probe(f"{action}: the encoder of `fisher`", _model, contenders)
    for command in COMMANDS:
        name, computes = command.split()[0], command not in ("--help", "recipes")
        arguments = ["-m", "gpuenc", *command.split(), *["--device", "DEVICE"] * computes]
        contenders = {OURS: partial(python, arguments)}
        if name in ("--help", "encode"):
            imports = "torch, sklearn.base, numba" if computes else "typer"
            contenders["its imports alone"] = partial(python, ["-c", f"import {imports}"])
        yield Probe(f"gpuenc {name}" + f": {PICTURES} JPEGs" * ("photos" in command), _workplace, contenders)
