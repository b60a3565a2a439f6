"""onnxruntime-training alone, with no torch around it."""

import contextlib
import logging
import os
import tempfile

import onnx
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as capi
from onnxruntime.training import api, artifacts, onnxblock

from ortbridge import trainable_weights

from ..agreement import fit_result, pass_result
from . import Contender


class Agent:
    """The gradient builder and the TrainingAgent that ORTModule runs on. It reads the arrays in place."""

    def __init__(self, path, inputs, weights, settings, input_gradients=()):
        _require_cpu(settings)
        ort.set_default_logger_severity(3)
        model = onnx.load(path)
        del model.graph.value_info[:]
        config = capi.OrtModuleGraphBuilderConfiguration()
        config.initializer_names = config.initializer_names_to_train = list(weights)
        config.input_names_require_grad = list(input_gradients)
        config.build_gradient_graph = True
        builder = capi.OrtModuleGraphBuilder()
        builder.initialize(model.SerializeToString(), config)
        # With symbolic dimensions its gradients can be wrong.
        builder.build(capi.TrainingGraphTransformerConfiguration(), [list(value.shape) for value in inputs.values()])
        serialized = builder.get_gradient_model()
        graph = onnx.load_from_string(serialized).graph

        options = ort.SessionOptions()
        options.intra_op_num_threads = settings.threads
        options.enable_mem_pattern = options.enable_mem_reuse = False
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        self._session = ort.InferenceSession(serialized, options, ["CPUExecutionProvider"])
        cpu = capi.OrtDevice(capi.OrtDevice.cpu(), capi.OrtDevice.default_memory(), 0)
        feeds, fetches = [value.name for value in graph.input], [value.name for value in graph.output]
        self._agent = capi.TrainingAgent(self._session._sess, feeds, [cpu], fetches, [cpu] * len(fetches), 0)
        self._feeds = _vector([(inputs | weights)[name] for name in feeds])
        self.differentiated = [name.removesuffix("_grad") for name in fetches]

    def forward(self):
        outputs, self._state = capi.OrtValueVector(), capi.PartialGraphExecutionState()
        self._agent.run_forward(self._feeds, outputs, self._state, None)
        return outputs[0].numpy()

    def backward(self, output_gradient):
        gradients = capi.OrtValueVector()
        self._agent.run_backward(_vector([output_gradient]), gradients, self._state)
        return gradients


def _vector(arrays):
    vector = capi.OrtValueVector()
    for array in arrays:
        vector.push_back(ort.OrtValue.ortvalue_from_numpy(array)._ortvalue)
    return vector


def passes(workload, case, settings):
    weights = {name: value.copy() for name, value in trainable_weights(case.model).items()}
    agent = Agent(case.model, case.inputs, weights, settings, case.inputs if workload.input_gradient else ())

    def call():
        return agent.forward(), agent.backward(case.output_gradient)

    def result(outcome):
        output, gradients = outcome
        values = case.inputs | weights
        return pass_result(output, [(values[n], gradients[i].numpy()) for i, n in enumerate(agent.differentiated)])

    return Contender(call, result, warm_up=call)


def fit(workload, case, settings):
    """Through its own training API: generated artifacts, a Module and an Optimizer."""
    _require_cpu(settings)
    logging.disable(logging.WARNING)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # generate_artifacts logs every pass, whatever the severity
    # Its loss is not halved, which Adam does not notice and SGD answers with half the rate.
    rule, rate = {
        "sgd": (artifacts.OptimType.SGD, workload.rate / 2),
        "adam": (onnxblock.optim.AdamW(eps=2e-8), workload.rate),
    }[workload.solver]
    starts = range(0, workload.rows, workload.batch)
    batches = [(case.X[i : i + workload.batch], case.y[i : i + workload.batch, None]) for i in starts]

    def call():
        with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
            model = onnx.load(case.model)
            artifacts.generate_artifacts(model, list(case.start), loss=artifacts.LossType.MSELoss, optimizer=rule)
            update = onnx.load("optimizer_model.onnx")
            update.ir_version = model.ir_version  # stamped by an onnx that is newer than this runtime
            onnx.save(update, "optimizer_model.onnx")
            state = api.CheckpointState.load_checkpoint("checkpoint")
            options = ort.SessionOptions()
            options.intra_op_num_threads = settings.threads
            module = api.Module("training_model.onnx", state, session_options=options)
            optimiser = api.Optimizer("optimizer_model.onnx", module)
        optimiser.set_learning_rate(rate)
        curve = []
        for _ in range(workload.epochs):
            total = 0.0
            for batch in batches:
                total += float(module(*batch))
                optimiser.step()
                module.lazy_reset_grad()
            curve.append(total / len(batches) / 2)
        return curve, [state.parameters[name].data for name in case.start]

    return Contender(call, lambda outcome: fit_result(*outcome))


def _require_cpu(settings):
    if settings.device != "cpu":
        raise ValueError("this peer is the CPU build of onnxruntime-training")
