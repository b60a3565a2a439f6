"""See where a `fit` spends its time, beside scikit-learn's fit of the same network."""

import argparse
import warnings
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import make_regression
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

from ortbridge import LearningRateSGDNesterov, OrtGradientForwardBackwardOptimizer
from ortbridge.plotting import plot_losses
from ortbridge.profiling import Profiler, profile, profile2df

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="use fewer rows and epochs")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)
warnings.simplefilter("ignore", ConvergenceWarning)

rows, epochs = (500, 6) if options.small else (2000, 20)
X, y = make_regression(rows + 200, 50, noise=5, random_state=0)
X, y = X.astype(np.float32), (y / y.std()).astype(np.float32)
X, y, X_val, y_val = X[:rows], y[:rows], X[rows:], y[rows:]

common = {"max_iter": epochs, "batch_size": 50, "random_state": 0}
theirs = MLPRegressor(hidden_layer_sizes=(64, 32), solver="sgd", learning_rate_init=0.005, alpha=0, tol=0, **common)
stats, _ = profile(lambda: theirs.fit(X, y))
print("scikit-learn: the functions with the most time of their own")
print(profile2df(stats, lambda path: Path(path).name).head(8).to_string(index=False))

# warm_start=False draws fresh weights, so only the architecture is taken from the fitted network.
rate = LearningRateSGDNesterov(0.005, learning_rate="constant")
ours = OrtGradientForwardBackwardOptimizer(
    to_onnx(theirs, X[:1], target_opset=18), learning_rate=rate, warm_start=False, validation_every=2, **common
)
with Profiler(operators=False, python=True) as python_side:
    ours.fit(X, y, X_val=X_val, y_val=y_val)
print("\nortbridge: the slowest Python functions in each phase")
print(python_side.show_profile_info(detailed=True, limit=2)[["phase", "function", "calls", "sum"]].to_string())

with Profiler() as profiler:
    ours.fit(X, y, X_val=X_val, y_val=y_val)
print(f"\nortbridge: the same fit, down to the nodes\n\n{profiler}")

profiler.plot(options.out / "profile_fit.png")
plot_losses({"ortbridge": ours, "scikit-learn": theirs}).figure.savefig(options.out / "profile_fit_losses.png")
