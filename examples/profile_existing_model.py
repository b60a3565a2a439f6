"""Find the slowest nodes of an ONNX file, forward and backward, without any data."""

import argparse
import shutil
from pathlib import Path

from ortbridge.plotting import plot_onnx
from ortbridge.profiling import export_table, profile_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", type=Path, help="by default, a small convolutional network is made")
parser.add_argument("--small", action="store_true", help="record fewer runs")
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)

path = options.model
if path is None:
    from _digits_cnn import digits, write_cnn

    path = write_cnn(options.out / "profiled_cnn.onnx", *digits()[:2], epochs=1)

profiler = profile_model(path, repeat=5 if options.small else 50, backward=True, profile_memory=True)
print(profiler.operators(by="op_type").head(8).to_string(index=False))
print("\nThe three slowest nodes in each direction")
print(profiler.operators(limit=3)[["node", "direction", "dur", "input_shapes"]].to_string(index=False))

tables = {"nodes": profiler.operators(), "kernels": profiler.operators(by="kernel"), "time": profiler.breakdown()}
export_table(tables, options.out / "model_profile.xlsx")
profiler.export_chrome_trace(options.out / "model_trace.json")
profiler.plot(options.out / "model_profile.png")
if shutil.which("dot"):
    plot_onnx(path, profile=profiler).figure.savefig(options.out / "model_graph.png")
else:
    print("Install Graphviz to see the graph coloured by time.")
