"""A small data set that needs no download: crops of the two photographs that scikit-learn ships."""

import numpy as np
from sklearn.datasets import load_sample_image

from gpuenc.io.datasets import Dataset

CROP_SIDE = 48
CROPS_PER_CLASS = 40

# A Fisher vector measures departures from the mixture. Fitted on so little, a larger mixture would
# learn each class by heart and leave none.
OVERRIDES = ("encoder.n_components=2", "encoder.pyramid=[[1, 1]]")

# The photograph, and the left, top, right and bottom of the area that shows each class.
# Only one area is smooth: SIFT could not tell the blurred leaves from the sky or the lake.
AREAS = {
    "leaves": ("flower.jpg", 450, 10, 640, 380),
    "pagoda": ("china.jpg", 100, 110, 320, 320),
    "petals": ("flower.jpg", 210, 130, 410, 320),
    "trees": ("china.jpg", 370, 345, 570, 425),
}


def demo_split() -> tuple[Dataset, Dataset]:
    """Training crops from the left half of each area, and test crops from the right half."""
    return _crops(half=0), _crops(half=1)


def _crops(half: int) -> Dataset:
    generator = np.random.default_rng(half)
    ids, crops, labels = [], [], []
    for label, (name, left, top, right, bottom) in AREAS.items():
        area = np.hsplit(load_sample_image(name)[top:bottom, left:right], 2)[half]
        corners = generator.integers(np.array(area.shape[:2]) - CROP_SIDE + 1, size=(CROPS_PER_CLASS, 2))
        for number, (y, x) in enumerate(corners):
            ids.append(f"{label}/{half}-{number:02}")
            crops.append(area[y : y + CROP_SIDE, x : x + CROP_SIDE])
            labels.append(label)
    return Dataset(ids, crops, labels)
