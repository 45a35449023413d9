import numpy as np
import pytest
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import gpuenc as ge
from tests.references import SAME, distance, draw, random_mixture


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("shift", [0, 1e4])
def test_em_follows_scikit_learn_from_one_start(rng, device, shift):
    x = draw(rng, random_mixture(rng, 6, 5), 3000) + np.float32(shift)
    variances = random_mixture(rng, 6, 5)[2]
    settings = {
        "max_iter": 15,
        "tol": 0,
        "weights_init": np.arange(1, 7) / 21,
        "precisions_init": 1 / variances.astype(float),
    }
    centred = x.astype(float) - shift
    expected = mixture.GaussianMixture(
        6, covariance_type="diag", reg_covar=0, means_init=centred[:6], **settings
    ).fit(centred)
    fitted = ge.GaussianMixture(6, means_init=x[:6], device=device, **settings).fit(x)
    assert fitted.score(x) == pytest.approx(expected.score(centred), abs=1e-4)
    assert fitted.lower_bound_ == pytest.approx(expected.lower_bound_, abs=1e-4)
    assert fitted.n_iter_ == 15
    tolerance = 5e-3 if shift else SAME  # float32 holds a mean near 1e4 only to 5e-4
    assert distance(fitted.means_.astype(float) - shift, expected.means_) < tolerance
    assert distance(fitted.covariances_, expected.covariances_) < tolerance
    assert distance(fitted.weights_, expected.weights_) < tolerance
    assert distance(fitted.predict_proba(x), expected.predict_proba(centred)) < tolerance
    assert distance(fitted.score_samples(x), expected.score_samples(centred)) < tolerance
    assert (fitted.predict(x) == expected.predict(centred)).mean() > 0.995


def test_likelihood_rises_until_converged(rng, device):
    x = draw(rng, random_mixture(rng, 5, 4), 1000)
    scores = [
        ge.GaussianMixture(5, max_iter=n, tol=0, random_state=0, device=device).fit(x).score(x)
        for n in range(1, 7)
    ]
    assert scores == sorted(scores)
    fitted = ge.GaussianMixture(5, random_state=0, device=device).fit(x)
    assert fitted.converged_
    assert fitted.n_iter_ < 100


@pytest.mark.parametrize("engine", ["torch", "faiss"])
def test_recovers_separated_components(rng, device, engine):
    pytest.importorskip(engine)
    _, means, variances = truth = random_mixture(rng, 4, 6, spread=6)
    fitted = ge.GaussianMixture(4, engine=engine, random_state=0, device=device).fit(draw(rng, truth, 8000))
    found, true = fitted.means_[:, 0].argsort(), means[:, 0].argsort()
    np.testing.assert_allclose(fitted.means_[found], means[true], atol=0.1)
    np.testing.assert_allclose(fitted.covariances_[found], variances[true], rtol=0.15)


def test_a_starved_component_is_restarted(rng, device):
    x = np.vstack([rng.normal(size=(300, 2)) + offset for offset in (0, 8)]).astype(np.float32)
    fitted = ge.GaussianMixture(2, means_init=[[4, 4], [1e3, 1e3]], tol=0, max_iter=60, device=device).fit(x)
    np.testing.assert_allclose(np.sort(fitted.means_[:, 0]), [0, 8], atol=0.3)


def test_zero_rows_get_a_component_at_the_variance_floor(rng, device):
    x = rng.normal(3, size=(800, 6)).astype(np.float32)
    x[:200] = 0
    fitted = ge.GaussianMixture(8, random_state=0, device=device).fit(x)
    assert fitted.covariances_.min() == pytest.approx(1e-4 * x.var(axis=0).max(), rel=1e-3)
    assert fitted.weights_[fitted.predict(x[:1])] == pytest.approx(0.25)
    assert np.isfinite(fitted.score(x))


@pytest.mark.parametrize("distinct", [1, 2])
def test_too_few_distinct_rows_give_a_finite_model_and_a_warning(rng, device, distinct):
    x = rng.normal(size=(distinct, 3)).astype(np.float32).repeat(40, axis=0)
    with pytest.warns(ConvergenceWarning, match=f"{16 - distinct} of 16 components"):
        fitted = ge.GaussianMixture(16, random_state=0, device=device).fit(x)
    assert fitted.weights_.sum() == pytest.approx(1)
    assert np.isfinite(
        ge.functional.fisher_vector([x], fitted.weights_, fitted.means_, fitted.covariances_)
    ).all()


def test_errors_name_their_cause(rng):
    x = rng.normal(size=(10, 3))
    with pytest.raises(NotFittedError):
        ge.GaussianMixture().score(x)
    with pytest.raises(ValueError, match=r"n_components=16.*only 10"):
        ge.GaussianMixture(16).fit(x)
    with pytest.raises(ValueError, match=r"means_init.*\(2, 3\).*\(3, 2\)"):
        ge.GaussianMixture(2, means_init=x[:2].T).fit(x)
    with pytest.raises(ValueError, match="variances must be above 0"):
        ge.GaussianMixture(2, precisions_init=-np.ones((2, 3))).fit(x)


@pytest.mark.filterwarnings("error")
def test_too_few_steps_warn_unless_they_are_a_budget(rng):
    x = rng.normal(size=(300, 3))
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 steps"):
        ge.GaussianMixture(4, max_iter=2, tol=1e-9).fit(x)
    assert not ge.GaussianMixture(4, max_iter=2, tol=0).fit(x).converged_
    assert not ge.FisherVector(4, max_iter=2, tol=1e-9).fit([x]).mixture_.converged_
