"""What is timed. `workload.prepare(folder)` gives the model file and the data that every contender receives."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from .contenders import MAKERS


class Workload:
    """Subclass it as a frozen dataclass with a `name`, and a `tolerance` for the distance between two results."""

    kind: str  # of a "loop", the first call is reported as its first epoch
    eager_peers = ("torch",)  # those that run unless --peers names others
    torch_imports = ()  # what the torch peers load before they are timed

    @property
    def makers(self):
        """{contender: `make(workload, case, settings) -> Contender`}, each a module's function or "module:function"."""
        return {name: kinds[self.kind] for name, kinds in MAKERS.items() if self.kind in kinds}

    def prepare(self, folder):
        """The case: whatever every contender is given. It is pickled."""
        raise NotImplementedError

    def shrunk(self):
        """The same kind of work at a size that only shows whether it runs."""
        raise NotImplementedError


@dataclass(frozen=True)
class FitCase:
    model: Path
    X: np.ndarray
    y: np.ndarray
    start: dict  # ONNX name -> value: each layer's matrix [in, out], then its bias [1, out]


@dataclass(frozen=True)
class Fit(Workload):
    """A whole `fit` of a ReLU regressor: half squared error, a constant rate, the rows in order."""

    name: str
    rows: int
    features: int
    hidden: tuple
    batch: int
    epochs: int
    rate: float
    solver: str = "sgd"
    eager_peers: tuple = ("scikit-learn", "torch")
    tolerance: float = 1e-2  # rounding differences grow over thousands of steps

    kind = "fit"

    def shrunk(self):
        return replace(self, rows=4 * self.batch, hidden=tuple(min(width, 16) for width in self.hidden), epochs=3)

    def regressor(self, **changes):
        """scikit-learn's twin, whose seed also decides everyone's start weights."""
        from sklearn.neural_network import MLPRegressor

        return MLPRegressor(
            hidden_layer_sizes=self.hidden,
            solver=self.solver,
            batch_size=self.batch,
            max_iter=self.epochs,
            n_iter_no_change=self.epochs + 1,
            learning_rate_init=self.rate,
            alpha=0,
            momentum=0,
            nesterovs_momentum=False,
            shuffle=False,
            random_state=0,
        ).set_params(**changes)

    def prepare(self, folder):
        from onnx.numpy_helper import to_array
        from skl2onnx import to_onnx
        from sklearn.datasets import make_regression
        from sklearn.exceptions import ConvergenceWarning

        X, y = make_regression(self.rows, self.features, noise=20, random_state=0)
        X, y = X.astype(np.float32), (y / y.std()).astype(np.float32)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            # A step too small to change a float32 leaves the start weights to be exported.
            unmoved = self.regressor(max_iter=1, learning_rate_init=1e-30).fit(X[: self.batch], y[: self.batch])
        model = to_onnx(unmoved, X[:1], target_opset=18)
        path = Path(folder, f"{self.name}.onnx")
        path.write_bytes(model.SerializeToString())
        stored = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
        names = [node.input[1] for node in model.graph.node if node.op_type in ("MatMul", "Add")]
        return FitCase(path, X, y, {name: stored[name] for name in names})


@dataclass(frozen=True)
class PassCase:
    model: Path
    inputs: dict
    output_gradient: np.ndarray


@dataclass(frozen=True)
class Pass(Workload):
    """One forward and one backward pass to every weight of `networks.<architecture>(*arguments)`, in eval mode."""

    name: str
    architecture: str
    arguments: tuple
    shape: tuple
    through_function: bool = False  # `cls.apply` instead of OnnxModule
    input_gradient: bool = False
    tolerance: float = 1e-3
    torch_imports: tuple = field(default=(), repr=False)

    kind = "pass"

    def shrunk(self):
        if self.architecture == "resnet18":
            return replace(self, arguments=(8, 10), shape=(2, 3, 32, 32))
        batch, *rest = self.shape
        if len(rest) == 3:
            rest[1:] = 32, 32
        return replace(self, shape=(min(batch, 2), *rest))

    def network(self):
        import torch

        from . import networks

        torch.manual_seed(0)
        return networks.perturb(getattr(networks, self.architecture)(*self.arguments)).eval()

    def prepare(self, folder):
        import torch

        from . import networks

        rng = np.random.default_rng(0)
        x = rng.standard_normal(self.shape, np.float32)
        network, example, path = self.network(), torch.from_numpy(x[:1]), Path(folder, f"{self.name}.onnx")
        networks.export(network, example, path)
        return PassCase(path, {"X": x}, rng.standard_normal((len(x), *network(example).shape[1:]), np.float32))


@dataclass(frozen=True)
class MiniLMPass(Pass):
    """The published ONNX file against the same weights in transformers."""

    architecture: str = "MiniLM"
    arguments: tuple = ()
    shape: tuple = (1, 16)
    torch_imports: tuple = field(default=("transformers.models.bert.modeling_bert",), repr=False)

    def network(self):
        from .networks import MiniLM

        return MiniLM().eval()

    def prepare(self, folder):
        from huggingface_hub import hf_hub_download

        rng = np.random.default_rng(0)
        ids = rng.integers(1000, 30000, self.shape, np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        return PassCase(path, inputs, rng.standard_normal((*self.shape, 384), np.float32))


# A unit that rounding puts on the other side of a ReLU's kink changes whole gradients a little.
_WITH_KINKS = 2e-2

WORKLOADS = [
    Fit("fit-mlp", 750, 100, (50, 10), batch=15, epochs=100, rate=1e-3),
    Fit("fit-mlp-adam", 750, 100, (50, 10), batch=15, epochs=100, rate=5e-5, solver="adam"),
    Fit("fit-linear", 750, 100, (), batch=15, epochs=100, rate=1e-3),
    Fit("fit-medium", 12_800, 256, (256, 128), batch=128, epochs=20, rate=2e-3),
    Fit("fit-large", 10_240, 784, (1024, 1024), batch=512, epochs=5, rate=1e-2, eager_peers=("torch",)),
    Pass("many-weights", "ManyWeights", (20,), (5, 3), through_function=True, input_gradient=True),
    MiniLMPass("minilm-small", shape=(1, 16)),
    MiniLMPass("minilm-batch", shape=(16, 64)),
    Pass("resnet18", "resnet18", (), (16, 3, 112, 112), tolerance=_WITH_KINKS),
    Pass("lstm", "Tagger", (64, 128, 2), (32, 50, 64)),
    Pass("depthwise", "depthwise", (16, 24, 48, 96), (16, 3, 112, 112), tolerance=_WITH_KINKS),
]
