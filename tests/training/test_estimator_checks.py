"""scikit-learn's own checks. They fit data of many widths, so the graph here pads every row to one width."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.utils.estimator_checks import check_decision_proba_consistency, check_estimator

from ortbridge import LearningRateAdam
from tests.models import parse

from .support import forward_backward, with_loss_output

# docs/trainers.md gives the reason for each.
CANNOT_HOLD = {
    "check_dtype_object",
    "check_estimators_partial_fit_n_features",
    "check_n_features_in_after_fitting",
    "check_sample_weight_equivalence_on_dense_data",
    "check_sample_weight_equivalence_on_sparse_data",
    "check_supervised_y_2d",
}
CANNOT_HOLD_FOR_CLASSIFIERS = {
    "check_classifiers_classes",
    "check_classifiers_train",
    "check_decision_proba_consistency",
}


def any_width(outputs):
    return parse(
        f"""any_width (float[N, F] X) => (float[N, {outputs}] Y) {{
            padded = Pad(X, pads)  first = Slice(padded, zero, width, one)  Y = Gemm(first, w, b)
        }}""",
        **{"pads": [0, 0, 0, 32], "zero": [0], "one": [1], "width": [32]},
        w=np.zeros((32, outputs), np.float32),
        b=np.zeros(outputs, np.float32),
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [forward_backward, pytest.param(with_loss_output, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("outputs", "loss"), [(1, "half_squared_error"), (4, "log")])
def test_only_the_documented_checks_fail(make, outputs, loss):
    trainer = make(any_width(outputs), loss, max_iter=10, learning_rate=LearningRateAdam(0.05))
    results = check_estimator(trainer, on_fail=None, on_skip=None)
    failed = {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"}
    excused = CANNOT_HOLD | (CANNOT_HOLD_FOR_CLASSIFIERS if loss == "log" else set())
    assert {name: error for name, error in failed.items() if name not in excused} == {}
    assert sum(result["status"] == "passed" for result in results) >= 45
    page = (Path(__file__).parents[2] / "docs" / "trainers.md").read_text(encoding="utf-8")
    assert all(f"`{name}`" in page for name in excused)


@pytest.mark.parametrize("outputs", [1, 2])
def test_decisions_agree_with_probabilities_where_the_graph_has_the_checks_two_classes(outputs):
    check_decision_proba_consistency("trainer", forward_backward(any_width(outputs), "log", max_iter=3, random_state=0))
