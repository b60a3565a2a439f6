"""What the samples of RNN, GRU and LSTM leave out. Differences are taken through the runtime's own kernels."""

import numpy as np
import pytest

import ortbridge
from tests.models import run
from tests.special import IS_OLD_RUNTIME

from .harness import S, check_model, gradients
from .samples.recurrent import GATES, layer

PARAMETERS = {
    "Affine": ([0.7], [0.1]),
    "Elu": ([0.8], []),
    "HardSigmoid": ([0.3], [0.4]),
    "LeakyRelu": ([0.2], []),
    "Relu": ([], []),
    "ScaledTanh": ([1.2], [0.6]),
    "Softplus": ([], []),
    "Softsign": ([], []),
    "ThresholdedRelu": ([0.1], []),
}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}


def check(sample):
    check_model(*sample.model(dynamic=True), sample.step)


def skip_if_rnn_parameters_are_per_direction():
    one = np.ones((1, 1, 1), np.float32)
    if run(*S("RNN", -one, one, one, hidden_size=1, activations=["LeakyRelu"]).model())[0].item() == 0:
        pytest.skip("this runtime's RNN reads activation_alpha and activation_beta against the specification")


@pytest.mark.parametrize("reset", [0, 1])
def test_bidirectional_gru_with_padding(reset):
    model, feeds = layer("GRU", "bidirectional", lengths=[5, 3, 1], steps=5, linear_before_reset=reset).model(True)
    derived, all_feeds = check_model(model, feeds)
    expected = run(derived, all_feeds)
    padding = np.arange(5)[:, None] >= [5, 3, 1]
    assert (expected[2][padding] == 0).all()
    assert expected[2][~padding].all()
    all_feeds["x0"] = np.where(padding[..., None], np.float32("nan"), feeds["x0"])
    for got, wanted in zip(run(derived, all_feeds), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("op_type", GATES)
def test_an_empty_sequence_in_the_batch(op_type):
    if op_type == "RNN" and IS_OLD_RUNTIME:
        pytest.skip("this runtime's RNN leaves that row of its final state unwritten")
    check(layer(op_type, "bidirectional", lengths=[0, 2], state=True))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("op_type", "options"),
    [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {}), ("LSTM", {"peepholes": True})],
)
def test_clip(op_type, options, bias):
    check(layer(op_type, state=True, clip=0.45, bias=bias, **options))


@pytest.mark.parametrize("peepholes", [True, False])
def test_coupled_input_and_forget_gates(peepholes):
    check(layer("LSTM", state=True, peepholes=peepholes, input_forget=1))


@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("defaults", [False, True])
def test_activations(op_type, name, defaults):
    if op_type == "RNN" and defaults:
        skip_if_rnn_parameters_are_per_direction()
    count = FUNCTIONS[op_type]
    given = zip(("activation_alpha", "activation_beta"), PARAMETERS[name], strict=True)
    options = {key: [v[0] * (1 - k / 8) for k in range(count)] for key, v in given if v and not defaults}
    check(layer(op_type, state=True, steps=2, step=4e-4, activations=[name] * count, **options))


def test_each_activation_takes_the_parameters_it_needs():
    names = ["Sigmoid", "LeakyRelu", "Tanh", "HardSigmoid", "Softsign", "ScaledTanh"]
    check(
        layer("LSTM", "bidirectional", activations=names, activation_alpha=[0.3, 0.25, 1.5], activation_beta=[0.4, 0.7])
    )
    skip_if_rnn_parameters_are_per_direction()
    options = {"activation_alpha": [0.9, 0.3], "activation_beta": [0.0, 0.0]}
    check(layer("RNN", "bidirectional", activations=["Tanh", "LeakyRelu"], **options))


@pytest.mark.parametrize("op_type", GATES)
def test_batch_first_layout(op_type):
    """The runtime has no kernel for it, so the reference is the same layer with time first."""
    options = {"direction": "bidirectional", "lengths": [3, 1, 2], "state": True, "steps": 4}
    model, feeds = layer(op_type, **options).model(True)
    _, _, derived, feeds = gradients(model, feeds, run(model, feeds))

    def swapped(name, array):
        if name.startswith("y0"):
            return array.transpose(2, 0, 1, 3)
        return array.swapaxes(0, 1) if name[:2] in ("x0", "x5", "x6", "y1", "y2") else array

    batch_first = ortbridge.gradient_model(layer(op_type, **options, layout=1).model(True)[0])
    results = run(batch_first, {name: swapped(name, array) for name, array in feeds.items()})
    for output, got, wanted in zip(derived.graph.output, results, run(derived, feeds), strict=True):
        np.testing.assert_allclose(got, swapped(output.name, wanted), atol=1e-6)
