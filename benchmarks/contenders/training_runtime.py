"""onnxruntime-training alone: its gradient builder and the TrainingAgent under ORTModule, with no torch around."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnxruntime.capi import _pybind_state as capi

from ortbridge import trainable_weights

from ..agreement import fit_result, pass_result
from . import Contender


class Agent:
    """Reads `inputs` and `weights` in place at each forward pass."""

    def __init__(self, path, inputs, weights, settings, input_gradients=()):
        if settings.device != "cpu":
            raise NotImplementedError("this peer is the CPU build")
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
