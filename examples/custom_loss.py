"""Turn an exported regressor into a predictor of the 90th percentile, with a loss written as an ONNX graph."""

import argparse
from pathlib import Path

import numpy as np
import onnx
from skl2onnx import to_onnx
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import scale

from ortbridge import LearningRateSGD, OrtGradientForwardBackwardOptimizer, OrtGradientOptimizer, add_loss_output

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="train for fewer epochs")
parser.add_argument("--out", type=Path, default=Path("out"), help="where to write the models")
arguments = parser.parse_args()
arguments.out.mkdir(parents=True, exist_ok=True)

X, y = (scale(array).astype(np.float32) for array in load_diabetes(return_X_y=True))
model = to_onnx(LinearRegression().fit(X, y), X[:1], target_opset=18)
settings = {
    "max_iter": 30 if arguments.small else 300,
    "learning_rate": LearningRateSGD(0.05, learning_rate="cosine"),
    "random_state": 0,
}

pinball = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18]>
    pinball (float[N, 1] prediction, float[N, 1] target) => (float[N, 1] loss)
    <float high = {0.9}, float low = {-0.1}> {
        gap = Sub(target, prediction)
        if_below = Mul(gap, high)
        if_above = Mul(gap, low)
        loss = Max(if_below, if_above)
    }""")
upper = OrtGradientForwardBackwardOptimizer(model, learning_loss=pinball, **settings).fit(X, y)
upper.get_trained_onnx(path=arguments.out / "percentile_90.onnx")
print(f"pinball loss:  {np.mean(y <= upper.predict(X)):.0%} of the targets lie below the prediction")

# The other trainer takes a graph that ends in its loss, and writes the weights back into the plain model.
median = OrtGradientOptimizer(add_loss_output(model, "absolute_error"), **settings).fit(X, y)
median.get_trained_onnx(model, path=arguments.out / "median.onnx")
print(f"absolute loss: {np.mean(y <= median.predict(X)):.0%} of the targets lie below the prediction")
