"""HOG as plain float64 loops over its definition. Nothing here imports gpuenc."""

import numpy as np

from tests.references import unit


def pixel_votes(image):
    """(H, W, 9) gradient magnitudes, each split between two orientations."""
    votes = np.zeros((*image.shape, 9))
    down, across = np.gradient(image.astype(float))
    for at in np.ndindex(image.shape):
        gx, gy = across[at], down[at]
        if (magnitude := np.hypot(gx, gy)) >= 1e-4:
            sign, rise = 1 if gx >= 0 else -1, abs(gy) + 2.0**-23
            r = (gx - sign * rise) / (abs(gx) + rise)
            angle = (-1 if gy < 0 else 1) * ((2 - sign) * np.pi / 4 + (0.1821 * r**2 - 0.9675) * r)
            lower, share = divmod(np.degrees(angle) % 180 / 20 - 0.5, 1)
            votes[at][int(lower) % 9] += magnitude * (1 - share)
            votes[at][int(lower + 1) % 9] += magnitude * share
    return votes


def dense_hog(image, step, c, start=0, min_contrast=0.0):
    """(N, 36) descriptors and their (N, 2) positions, for cells of c pixels."""
    margin = 3 * c // 4
    ys, xs = (range(start + margin, side - margin, step) for side in image.shape)
    if not (ys and xs):
        return np.zeros((0, 36)), np.zeros((0, 2))
    votes, u = pixel_votes(image), np.arange(1 - c, c)
    triangle = np.outer(c - abs(u), c - abs(u)) / c**2

    def cell(y, x):
        around = votes.take(y + u, axis=0, mode="clip").take(x + u, axis=1, mode="clip")
        return (around * triangle[..., None]).sum(axis=(0, 1))

    descriptors, positions = [], []
    for y in ys:
        for x in xs:
            raw = np.concatenate([cell(y + i, x + j) for i in (-c // 2, c // 2) for j in (-c // 2, c // 2)])
            descriptors.append(unit(np.minimum(unit(raw), 0.2)) * (raw.sum() / (2 * c) ** 2 >= min_contrast))
            positions.append([(x + 0.5) / image.shape[1], (y + 0.5) / image.shape[0]])
    return np.array(descriptors), np.array(positions)
