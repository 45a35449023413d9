"""The files and the variables that the manual's examples take for granted, all small."""

import shlex
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

import gpuenc as ge
from gpuenc.cli import main

CLASSES, PER_CLASS = ("cat", "dog", "kitchen"), 8
SIDE = 96  # half of the pictures must give the 1,024 descriptors that the largest recipe's atoms start from
ROWS, WIDTH = 48, 96  # of a set of descriptors; the examples reduce them to 80 values


def write_props():
    """Fill the current folder, and return the variables."""
    rng = np.random.default_rng(0)
    pictures = _write_pictures(rng)
    descriptors = _write_descriptors(rng, pictures["paths"])
    return pictures | descriptors | _write_codebooks(descriptors["rows"]) | _write_models(pictures)


def _place(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return path


def _write_pictures(rng):
    """Noisy stripes, whose direction tells the class."""
    y, x = np.mgrid[:SIDE, :SIDE]
    labels = [label for label in CLASSES for _ in range(PER_CLASS)]
    paths = [f"photos/{label}/{number}.jpg" for number, label in enumerate(labels)]
    rows = ["path,label,split"]
    for number, (path, label) in enumerate(zip(paths, labels, strict=True)):
        angle = CLASSES.index(label)
        stripes = np.sin((x * np.cos(angle) + y * np.sin(angle)) / rng.uniform(2, 4))
        pixels = 128 + 60 * stripes[..., None] + rng.uniform(-60, 60, (SIDE, SIDE, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(_place(path))
        season, split = (("summer", "train"), ("winter", "test"))[number % 2]
        shutil.copy(path, _place(path.replace("photos", season)))
        rows.append(f"{path},{label},{split}")
    Path("list.csv").write_text("\n".join(rows))
    for copy in ("new/1.jpg", "more/1.jpg", "query.jpg", "copy.jpg"):
        shutil.copy(paths[0], _place(copy))
    images = [ge.read_image(path) for path in paths]
    return {"paths": paths, "many_paths": paths * 11, "labels": labels, "images": images}


def _write_descriptors(rng, paths):
    # Rows much longer than 1 would make sparse codes dense and slow.
    sets = [normalize(rng.random((ROWS + number, WIDTH), np.float32)) for number in range(len(paths))]
    positions = [rng.random((len(matrix), 2), np.float32) for matrix in sets]
    with h5py.File("feats-superpoint.h5", "w") as groups:
        for path, matrix in zip(paths, sets, strict=True):
            np.save(_place(path.replace("photos", "descriptors").replace(".jpg", ".npy")), matrix)
            groups[f"{path}/descriptors"] = matrix.T
    rows = np.concatenate(sets)
    np.save("descriptors.npy", (255 * rows).astype(np.uint8))
    return {
        "matrices": sets,
        "sets": ge.Descriptors.from_list(sets, positions),
        "rows": rows,
        "descriptors": rows,
        "columns": sets[0].T,
    }


def _write_codebooks(rows):
    gmm = GaussianMixture(4, covariance_type="diag", random_state=0).fit(rows)
    kmeans = KMeans(8, random_state=0).fit(rows)
    savemat("gmm.mat", {"means": gmm.means_.T, "covariances": gmm.covariances_.T, "priors": gmm.weights_})
    mixture = {"weights": gmm.weights_, "means": gmm.means_, "variances": gmm.covariances_}
    centers = kmeans.cluster_centers_
    return mixture | {"gmm": gmm, "kmeans": kmeans, "centers": centers, "atoms": centers}


def _write_models(pictures):
    paths, labels = pictures["paths"], pictures["labels"]
    encoder = ge.ImageEncoder(pca=32, encoder=ge.FisherVector(8), random_state=0)
    model = make_pipeline(encoder, ge.LinearSVC()).fit(paths, labels)
    for name in ("model.safetensors", "photos.safetensors"):
        ge.save(model, name)
    vectors = encoder.transform(paths)
    for name in ("train.npy", "OUT.npy"):
        run_command("encode", "model.safetensors", "photos/", "-o", name)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, stride=8), torch.nn.ReLU())
    return {
        "model": model,
        "encoder": encoder,
        "sift_encoder": encoder,
        "cnn_encoder": ge.ImageEncoder(ge.DeepFeatures(backbone), encoder=ge.VLAD(4)),
        "vectors": vectors,
        "new_vectors": vectors[:2],
        "label_of": {path.removeprefix("photos/"): label for path, label in zip(paths, labels, strict=True)},
        "backbone": backbone,
        "batch": torch.from_numpy(np.stack(pictures["images"])).permute(0, 3, 1, 2) / 255,
        "classes": len(CLASSES),
    }


def run_command(*arguments):
    """Run `gpuenc` in this process, which spares each command the seconds that importing torch takes."""
    with pytest.raises(SystemExit) as end:
        main(arguments)
    assert end.value.code == 0, f"gpuenc {shlex.join(arguments)}"
