"""Grad-CAM as one .onnx file: it gives the logits and a heat map, and needs only ONNX Runtime to run."""

import argparse
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from _digits_cnn import digits, write_cnn
from matplotlib.figure import Figure
from onnx import TensorProto, helper, numpy_helper

from ortbridge import gradient_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="train the classifier for fewer epochs")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()

*training, images, labels = digits()
model = onnx.load(write_cnn(options.out / "digits_cnn.onnx", *training, epochs=3 if options.small else 20))

# The score is how far each image's best logit stands above its mean logit, which means nothing by itself.
# Ask for its gradient at the last feature maps.
last_relu = [node for node in model.graph.node if node.op_type == "Relu"][-1]
model.graph.node.extend(
    [
        helper.make_node("ReduceMax", ["logits", "axis_one"], ["best_logit"]),
        helper.make_node("ReduceMean", ["logits", "axis_one"], ["mean_logit"]),
        helper.make_node("Sub", ["best_logit", "mean_logit"], ["lead"]),
        helper.make_node("ReduceSum", ["lead"], ["score"], keepdims=0),
    ]
)
model.graph.initializer.append(numpy_helper.from_array(np.int64([1]), "axis_one"))
maps = last_relu.output[0]
model.graph.output.append(onnx.ValueInfoProto(name=maps))
explainer = gradient_model(model, wrt=maps, of="score")

# The incoming gradient is always 1. The heat map weights each feature map by its mean gradient.
graph = explainer.graph
constants = {graph.input.pop().name: np.float32(1), "channel_axis": np.int64([1])}
graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items())
graph.node.extend(
    [
        helper.make_node("GlobalAveragePool", [f"{maps}_grad"], ["importance"]),
        helper.make_node("Mul", ["importance", maps], ["weighted_maps"]),
        helper.make_node("ReduceSum", ["weighted_maps", "channel_axis"], ["evidence"], keepdims=0),
        helper.make_node("Relu", ["evidence"], ["heat_map"]),
    ]
)
del graph.output[1:]
graph.output.append(helper.make_tensor_value_info("heat_map", TensorProto.FLOAT, ["batch", "height", "width"]))
onnx.checker.check_model(explainer, full_check=True)
path = options.out / "grad_cam.onnx"
onnx.save(explainer, path)

session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
logits, heat_maps = session.run(None, {"image": images[:8].numpy()})
figure = Figure(figsize=(9, 2.8), layout="constrained")
for (top, bottom), image, scores, heat in zip(figure.subplots(2, 8).T, images, logits, heat_maps, strict=False):
    top.imshow(image[0], cmap="gray_r")
    bottom.imshow(heat, cmap="inferno", interpolation="bilinear")
    top.set(xticks=[], yticks=[], title=f"reads {scores.argmax()}")
    bottom.set(xticks=[], yticks=[])
figure.savefig(options.out / "grad_cam.png")
print(f"{path}: image -> {', '.join(output.name for output in session.get_outputs())}")
