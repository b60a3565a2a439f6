"""Train one ONNX model on scikit-learn's digits, with a trainer and through torch, beside scikit-learn itself."""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from ortbridge import LearningRateAdam, OnnxModule, OrtGradientForwardBackwardOptimizer

BATCH, RATE = 32, 0.003


def fit_scikit_learn(X, y, epochs, rate=RATE):
    classifier = MLPClassifier(
        (64,),
        alpha=0,
        batch_size=BATCH,
        learning_rate_init=rate,
        max_iter=epochs,
        n_iter_no_change=epochs,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return classifier.fit(X, y)


def fit_with_trainer(model, X, y, epochs, path):
    trainer = OrtGradientForwardBackwardOptimizer(
        model,
        learning_loss="log",
        learning_rate=LearningRateAdam(RATE),
        max_iter=epochs,
        batch_size=BATCH,
        random_state=0,
    )
    trainer.fit(X, y).get_trained_onnx(path=path)


def fit_through_torch(model, X, y, epochs, path):
    module = OnnxModule(model, outputs=["probabilities"])
    optimiser = torch.optim.Adam(module.parameters(), RATE)
    X, y = torch.from_numpy(X), torch.from_numpy(y)
    for _ in range(epochs):
        for rows in torch.randperm(len(X)).split(BATCH):
            optimiser.zero_grad()
            torch.nn.functional.nll_loss(module(X[rows]).clamp_min(1e-30).log(), y[rows]).backward()
            optimiser.step()
    module.to_onnx(path)


def accuracy_of_file(path, X, y):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return np.mean(session.run(["label"], {"X": X})[0] == y)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="train for fewer epochs")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where to write the models")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    epochs = 5 if arguments.small else 40
    torch.manual_seed(0)

    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split((X / 16).astype(np.float32), y, random_state=0)
    # A rate too small to change a float32 leaves scikit-learn's starting weights, so all three start alike.
    model = arguments.out / "digits_untrained.onnx"
    untrained = to_onnx(fit_scikit_learn(X, y, 1, rate=1e-30), X[:1], target_opset=18, options={"zipmap": False})
    model.write_bytes(untrained.SerializeToString())

    print(f"Digits: {len(X)} rows to train on, {len(X_test)} held out; a 64-64-10 network; Adam, {epochs} epochs\n")
    print(f"{'':24}{'accuracy':>9}{'seconds':>9}  file")
    print(f"{'untrained':24}{accuracy_of_file(model, X_test, y_test):9.1%}{'':9}  {model}")
    start = time.perf_counter()
    classifier = fit_scikit_learn(X, y, epochs)
    seconds = time.perf_counter() - start
    print(f"{'scikit-learn':24}{classifier.score(X_test, y_test):9.1%}{seconds:9.2f}")
    for title, fit, name in (
        ("ortbridge trainer", fit_with_trainer, "digits_trained.onnx"),
        ("ortbridge through torch", fit_through_torch, "digits_trained_through_torch.onnx"),
    ):
        path, start = arguments.out / name, time.perf_counter()
        fit(model, X, y, epochs, path)
        seconds = time.perf_counter() - start
        print(f"{title:24}{accuracy_of_file(path, X_test, y_test):9.1%}{seconds:9.2f}  {path}")


if __name__ == "__main__":
    main()
