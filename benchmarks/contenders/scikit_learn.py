"""scikit-learn's MLPRegressor, in float32 like the others. It always runs on the CPU."""

import itertools
import warnings

import sklearn.neural_network  # noqa: F401 (not to be imported inside the timed call)
from sklearn.exceptions import ConvergenceWarning

from ..agreement import fit_result
from . import Contender


def fit(workload, case, settings):
    warnings.simplefilter("ignore", ConvergenceWarning)

    def result(regressor):
        layers = zip(regressor.coefs_, regressor.intercepts_, strict=True)
        return fit_result(regressor.loss_curve_, itertools.chain(*layers))

    return Contender(lambda: workload.regressor().fit(case.X, case.y), result)
