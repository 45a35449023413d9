"""Encoders on codebooks that other libraries fitted."""

import numpy as np
import pytest
from skimage.feature import fisher_vector as skimage_fisher_vector
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture
from sklearn.pipeline import make_pipeline

import gpuenc as ge
from tests import references
from tests.encoders.test_vlad import reference as reference_vlad
from tests.references import SAME, distance, draw, random_mixture

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def mixture(rng):
    return random_mixture(rng, 4, 6)


@pytest.fixture
def x(rng, mixture):
    return draw(rng, mixture, 300)


def reloaded(encoder, folder):
    ge.save(encoder, folder / "model")
    return ge.load(folder / "model")


@pytest.mark.parametrize("improved", [False, True])
def test_scikit_images_vectors(x, tmp_path, improved):
    model = GaussianMixture(4, covariance_type="diag", random_state=0).fit(x.astype(float))
    expected = skimage_fisher_vector(x[:99].astype(float), model, improved=improved)
    settings = {"layout": "scikit-image", "improved": improved}
    encoder = reloaded(ge.FisherVector.from_mixture(model, **settings), tmp_path)
    assert encoder.dimension == len(expected)
    assert distance(encoder.transform([x[:99]])[0], expected) < SAME
    arrays = model.weights_, model.means_, model.covariances_
    assert distance(ge.functional.fisher_vector([x[:99]], *arrays, **settings)[0], expected) < SAME


def test_a_spherical_mixture_keeps_its_posteriors(x):
    model = GaussianMixture(4, covariance_type="spherical", random_state=0).fit(x)
    encoder = ge.FisherVector.from_mixture(model)
    assert distance(encoder.mixture_.predict_proba(x), model.predict_proba(x)) < SAME


def test_vlfeats_arrays(x, mixture, tmp_path):
    weights, means, variances = mixture
    encoder = reloaded(ge.FisherVector.from_vlfeat(means.T, variances.T, weights[:, None]), tmp_path)
    assert distance(encoder.transform([x])[0], references.fisher_vector(x, *mixture)) < SAME
    assert distance(ge.VLAD.from_vlfeat(means.T).transform([x])[0], reference_vlad(x, means)) < SAME


def test_the_local_fisher_vectors(x):
    fitted = ge.KDNFisherVector(4, candidates=3, keep=2, random_state=0).fit([x])
    encoder = ge.KDNFisherVector.from_mixture(fitted.mixture_, sets=[x], candidates=3, keep=2)
    assert distance(encoder.transform([x]), fitted.transform([x])) < SAME
    with pytest.raises(ValueError, match="pass descriptors as sets="):
        ge.KDNFisherVector.from_mixture(fitted.mixture_)


@pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans, ge.KMeans])
def test_k_means(x, tmp_path, kind):
    model = kind(5, random_state=0).fit(x)
    bag, vlad, llc = (reloaded(e.from_centers(model), tmp_path) for e in (ge.BagOfWords, ge.VLAD, ge.LLC))
    assert distance(bag.transform([x])[0], np.bincount(model.predict(x)) / len(x)) < SAME
    assert distance(vlad.transform([x[:50]])[0], reference_vlad(x[:50], model.cluster_centers_)) < SAME
    assert distance(llc.transform([x]), ge.functional.llc([x], model.cluster_centers_)) < SAME
    assert vlad.sigma_ == pytest.approx(np.sqrt(((x - model.cluster_centers_[model.labels_]) ** 2).mean()))


@pytest.mark.parametrize("spherical", [False, True])
def test_faiss(x, tmp_path, spherical):
    model = pytest.importorskip("faiss").Kmeans(6, 5, spherical=spherical)
    with pytest.raises(ValueError, match="call its train"):
        ge.VLAD.from_centers(model)
    model.train(x)
    expected = reference_vlad(x[:50], model.centroids, "cosine" if spherical else "hard")
    assert distance(reloaded(ge.VLAD.from_centers(model), tmp_path).transform([x[:50]])[0], expected) < SAME


def test_the_codebook_is_a_copy_that_survives_a_pipeline_when_frozen(x, mixture):
    centers, sets = mixture[1].copy(), x.reshape(10, 30, 6)
    encoder = ge.VLAD.from_centers(centers)
    centers[:] = 0
    model = make_pipeline(FrozenEstimator(encoder), ge.LinearSVC()).fit(sets, np.arange(10) % 2)
    assert distance(model[0].transform(sets)[0], reference_vlad(sets[0], mixture[1])) < SAME


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w, m, v: ge.FisherVector.from_mixture((w, m.T, v.T)), r"\(6, 4\).*transposed.*from_vlfeat"),
        (lambda w, m, v: ge.FisherVector.from_vlfeat(m, v, w), r"D × K.*\(4, 6\).*transposed.*from_mixture"),
        (lambda w, m, v: ge.FisherVector.from_mixture((m, v, w)), r"not weights of shape \(4, 6\)"),
        (lambda w, m, v: ge.FisherVector.from_mixture((2 * w, m, v)), "sum to 1, not 2"),
        (lambda w, m, v: ge.FisherVector.from_mixture((w, m, -v)), "variances must be above 0"),
        (lambda w, m, v: ge.FisherVector.from_mixture((w, m, v), n_components=5), "n_components=5.* has 4"),
        (lambda w, m, v: ge.FisherVector.from_mixture((w, m, v), layout="skimage"), "layout must be one of"),
        (lambda w, m, v: ge.VLAD.from_centers(m.T, n_clusters=4), "6 centres of width 4.*from_vlfeat"),
        (lambda w, m, v: ge.VLAD.from_centers(m.T).transform([m]), "transposed.*from_vlfeat"),
        (lambda w, m, v: ge.VLAD.from_centers(m * np.nan), "holds NaN"),
        (lambda w, m, v: ge.VLAD.from_centers(w), r"matrix, not shape \(4,\)"),
        (lambda w, m, v: ge.VLAD.from_centers(m, assignment="soft"), "needs sigma"),
        (lambda w, m, v: ge.nn.NetVLAD(ge.VLAD.from_centers(m)), "needs sigma"),
        (lambda w, m, v: ge.LLC.from_centers(m), "neighbors=5 .* n_clusters=4"),
    ],
)
def test_bad_arrays_are_named(mixture, build, message):
    with pytest.raises(ValueError, match=message):
        build(*mixture)


def test_unsuitable_models_are_named(x):
    for kind in ("full", "tied"):
        with pytest.raises(ValueError, match=f"'diag' or 'spherical', not '{kind}'"):
            ge.FisherVector.from_mixture(GaussianMixture(6, covariance_type=kind, max_iter=1).fit(x))
    with pytest.raises(TypeError, match="BayesianGaussianMixture's posteriors"):
        ge.FisherVector.from_mixture(BayesianGaussianMixture(covariance_type="diag").fit(x))
    with pytest.raises(TypeError, match="GaussianMixture, not KMeans"):
        ge.FisherVector.from_mixture(KMeans(2).fit(x))
    with pytest.raises(TypeError, match=r"KMeans .*, not GaussianMixture"):
        ge.VLAD.from_centers(GaussianMixture().fit(x))
    for build, model in ((ge.FisherVector.from_mixture, GaussianMixture()), (ge.VLAD.from_centers, KMeans())):
        with pytest.raises(NotFittedError):
            build(model)
