"""A data set, its splits, and a digest that changes whenever the data does."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

import gpuenc as ge
from gpuenc.io.datasets import Dataset
from gpuenc.jobs.classes import labelled, random_split, training_size
from gpuenc.jobs.monitor import Monitor


class Corpus:
    """A folder of classes of pictures, or a .npz file of finished `features` and their `labels`."""

    def __init__(self, path: Path) -> None:
        if path.suffix == ".npz":
            with np.load(path) as file:
                if not {"features", "labels"} <= set(file):
                    raise ValueError(f"{path} needs the arrays 'features' and 'labels', not {list(file)}")
                rows, labels = list(file["features"]), list(map(str, file["labels"]))
            self.data, files = Dataset(list(map(str, range(len(rows)))), rows, labels), [str(path)]
        else:
            self.data = labelled(ge.read_dataset(path), Monitor())
            files = list(self.data.files())
        digest = hashlib.sha256(json.dumps([self.data.ids, self.data.labels]).encode())
        for name in files:
            digest.update(Path(name).read_bytes())
        self.digest, self.labels = digest.hexdigest(), np.array(self.data.labels)

    def split(self, train_per_class: int, seed: int) -> tuple[list[int], list[int]]:
        """The places of the training and test items that `gpuenc evaluate` draws with this seed."""
        places = replace(self.data, items=list(range(len(self.data))))
        train, test = random_split(places, training_size(places, train_per_class, Monitor()), seed)
        return train.items, test.items
