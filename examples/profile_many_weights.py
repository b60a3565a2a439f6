"""Profile a graph of many tiny weights, where the cost of each call outweighs the arithmetic."""

import argparse
from pathlib import Path

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

from ortbridge import TorchOrtFactory
from ortbridge.profiling import Profiler, profile, profile2df, profile2graph

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="take fewer steps")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)

# Y is the sum of sigmoid(X @ W) over twenty weights.
rng = np.random.default_rng(0)
arrays = {f"W{i}": rng.standard_normal((3, 1), np.float32) for i in range(20)}
nodes = []
for name in arrays:
    nodes.append(helper.make_node("MatMul", ["X", name], [f"{name}.score"], f"{name}.product"))
    nodes.append(helper.make_node("Sigmoid", [f"{name}.score"], [f"{name}.term"], f"{name}.sigmoid"))
nodes.append(helper.make_node("Sum", [f"{name}.term" for name in arrays], ["Y"], "total"))
graph = helper.make_graph(
    nodes,
    "many_weights",
    [helper.make_tensor_value_info("X", TensorProto.FLOAT, ["N", 3])],
    [helper.make_tensor_value_info("Y", TensorProto.FLOAT, ["N", 1])],
    [numpy_helper.from_array(array, name) for name, array in arrays.items()],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)

function = TorchOrtFactory(model, list(arrays), class_name="ManyWeights").create_class()
weights = [torch.tensor(array, requires_grad=True) for array in arrays.values()]
x = torch.randn(5, 3)


def train(steps=20 if options.small else 200):
    for _ in range(steps):
        function.apply(x, *weights).sum().backward()


def file_name(path):
    return Path(path).name


train(1)  # builds the graphs, which would otherwise fill every profile

print("cProfile: the functions with the most time of their own")
stats, _ = profile(train)
print(profile2df(stats, file_name).head(8).to_string(index=False))

print("\nThe call tree")
root, _ = profile2graph(stats, file_name)
print(root.to_text(fct_width=50))

print("\ntorch.profiler")
with torch.profiler.profile() as theirs:
    train()
print(theirs.key_averages().table(sort_by="self_cpu_time_total", row_limit=6, max_name_column_width=40))

with torch.profiler.profile() as theirs, Profiler(warmup=1) as ours:
    train()
print(ours)

theirs.export_chrome_trace(str(options.out / "many_weights_torch.json"))
ours.export_chrome_trace(options.out / "many_weights.json", merge_with=options.out / "many_weights_torch.json")
print(f"\nOpen {options.out / 'many_weights.json'} in Perfetto to see torch's calls and the kernels together.")
