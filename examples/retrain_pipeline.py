"""Retrain an exported scikit-learn pipeline on new labels, with a search, early stopping and checkpoints."""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ortbridge import LearningRateAdam, OrtGradientForwardBackwardOptimizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="train for fewer epochs")
parser.add_argument("--out", type=Path, default=Path("out"), help="where to write the model and the checkpoint")
arguments = parser.parse_args()
arguments.out.mkdir(parents=True, exist_ok=True)

X, digits = load_digits(return_X_y=True)
names = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
X, X_test, y, y_test = train_test_split(X.astype(np.float32), names[digits], random_state=0)

# The file that was deployed: fitted on wrong labels, and exported with its scaler, label output and ZipMap.
pipeline = make_pipeline(StandardScaler(), LogisticRegression(tol=0.01))
deployed = to_onnx(pipeline.fit(X, np.random.default_rng(0).permutation(y)), X[:1], target_opset=18)

trainer = OrtGradientForwardBackwardOptimizer(
    deployed,
    learning_loss="log",
    learning_rate=LearningRateAdam(),
    max_iter=10 if arguments.small else 200,
    batch_size=32,
    early_stopping=True,
    random_state=0,
)
search = GridSearchCV(trainer, {"learning_rate__eta0": [0.001, 0.01, 0.1]}, cv=3, refit=False).fit(X, y)
trainer.set_params(**search.best_params_, checkpoint=arguments.out / "pipeline.ckpt", checkpoint_every=5).fit(X, y)
print(f"{search.best_params_}: ran {trainer.n_iter_} epochs and kept the weights of epoch {trainer.best_iter_}")

path = arguments.out / "pipeline_retrained.onnx"
OrtGradientForwardBackwardOptimizer.load(trainer.checkpoint).get_trained_onnx(path=path)
for title, model in (("before", deployed.SerializeToString()), ("after", path)):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    print(f"held-out accuracy {title}: {np.mean(session.run(None, {'X': X_test})[0] == y_test):.1%}")
