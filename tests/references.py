"""Each method as plain float64 loops over its definition. Nothing here imports gpuenc."""

import math

import numpy as np
from scipy.ndimage import correlate1d, gaussian_filter
from scipy.special import logsumexp

SAME = 2e-4  # relative L2 distance within which two float32 results count as the same


def distance(result, reference):
    result, reference = (
        np.asarray(a.detach().cpu() if hasattr(a, "cpu") else a, float) for a in (result, reference)
    )
    assert result.shape == reference.shape
    return np.linalg.norm(result - reference) / (np.linalg.norm(reference) or 1)


def unit(vector):
    return vector / (np.linalg.norm(vector) or 1)


def random_mixture(rng, K, D, spread=1.0):
    """Overlapping components with unequal weights and variances, in float32."""
    weights = rng.uniform(0.2, 1, K)
    means = rng.normal(size=(K, D)) * spread * 3 / math.sqrt(D)
    variances = rng.uniform(0.3, 0.8, D) * np.exp(rng.normal(size=(K, D)) / math.sqrt(D))
    return tuple(a.astype(np.float32) for a in (weights / weights.sum(), means, variances))


def draw(rng, mixture, count):
    weights, means, variances = mixture
    k = rng.integers(len(weights), size=count)
    return (means[k] + np.sqrt(variances[k]) * rng.normal(size=(count, means.shape[1]))).astype(np.float32)


def moments(x, weights, means, variances):
    """Σ q, (Σ q z, Σ q (z² − 1)) and the log-likelihood."""
    x, weights, means, variances = (np.asarray(a, float) for a in (x, weights, means, variances))
    mass, deviations, likelihood = np.zeros(len(weights)), np.zeros((2, *means.shape)), 0.0
    for row in x:
        z = (row - means) / np.sqrt(variances)
        log_joint = np.log(weights) - 0.5 * (z**2 + np.log(2 * np.pi * variances)).sum(axis=1)
        log_density = logsumexp(log_joint)
        q = np.exp(log_joint - log_density)
        q[q < 1e-6] = 0
        mass += q
        deviations += q[:, None] * np.stack([z, z**2 - 1])
        likelihood += log_density
    return mass, deviations, likelihood


def fisher_vector(x, weights, means, variances, improved=True, power=0.5, weight_block=False):
    weights = np.asarray(weights, float)
    mass, (first, second), _ = moments(x, weights, means, variances)
    count = max(len(x), 1)
    parts = [first / np.sqrt(weights)[:, None] / count, second / np.sqrt(2 * weights)[:, None] / count]
    if weight_block:
        parts.append((mass / count - weights) / np.sqrt(weights) * (len(x) > 0))
    vector = np.concatenate([part.ravel() for part in parts])
    return unit(np.sign(vector) * np.abs(vector) ** power) if improved else vector


def regions(positions, pyramid):
    """A mask of rows for each region."""
    x, y = np.asarray(positions, float).T
    for rows, columns in pyramid:
        row, column = np.minimum(y * rows // 1, rows - 1), np.minimum(x * columns // 1, columns - 1)
        for i in range(rows):
            for j in range(columns):
                yield (row == i) & (column == j)


def squared_distances(x, centers):
    centers = np.asarray(centers, float)
    return np.array([((row - centers) ** 2).sum(axis=1) for row in np.asarray(x, float)]).reshape(
        -1, len(centers)
    )


def dense_sift(image, step, b, start=0, blur=0.0, min_contrast=0.0, root=False):
    """(N, 128) descriptors and their (N, 2) positions."""
    height, width = image.shape
    corners = [(y, x) for y in range(start, height - 3 * b, step) for x in range(start, width - 3 * b, step)]
    if not corners:
        return np.zeros((0, 128)), np.zeros((0, 2))
    image = gaussian_filter(image.astype(float), blur, mode="nearest", radius=math.ceil(4 * blur))
    gy, gx = np.gradient(image)
    magnitude = np.hypot(gx, gy) * (np.hypot(gx, gy) >= 1e-4)
    rise = np.abs(gy) + 2.0**-23
    r = np.where(gx >= 0, gx - rise, gx + rise) / (np.abs(gx) + rise)
    angle = np.where(gy < 0, -1, 1) * (np.where(gx >= 0, 1, 3) * np.pi / 4 + (0.1821 * r**2 - 0.9675) * r)
    lower, upper_share = np.divmod(angle / (np.pi / 4), 1)
    maps = np.stack(
        [
            magnitude * ((lower % 8 == t) * (1 - upper_share) + ((lower + 1) % 8 == t) * upper_share)
            for t in range(8)
        ],
        -1,
    )
    u = np.arange(1 - b, b)
    for axis in (0, 1):
        maps = correlate1d(maps, 1 - np.abs(u) / b, axis=axis, mode="nearest")
    window = [np.exp(-((u + b * (i - 1.5)) ** 2) / (2 * (2 * b) ** 2)).mean() for i in range(4)]

    descriptors = []
    for y, x in corners:
        raw = np.concatenate(
            [maps[y + b * i, x + b * j] * window[i] * window[j] for i in range(4) for j in range(4)]
        )
        descriptor = unit(np.minimum(unit(raw), 0.2)) * (raw.sum() / (3 * b + 1) ** 2 >= min_contrast)
        descriptors.append(np.sqrt(descriptor / (descriptor.sum() or 1)) if root else descriptor)
    return np.array(descriptors), (np.array(corners)[:, ::-1] + 1.5 * b + 0.5) / (width, height)
