"""Recomputation and long attention on real architectures."""

import warnings

import pytest
import torch

from benchmarks.agreement import difference
from benchmarks.networks import perturb
from ortbridge import OnnxModule

from .networks import ARCHITECTURES, export
from .test_torch_exports import EXPORT_BATCH, outcome
from .test_transformers import ENCODER, MODELS, WORDS, ByPosition, images, text

pytestmark = pytest.mark.slow

DEEPER = {"num_hidden_layers": 3, "n_layer": 3, "num_layers": 2, "n_positions": 1024, "max_position_embeddings": 1024}
TEXT_MODELS = {name: entry for name, entry in MODELS.items() if entry[0] is not images} | {"BertModel": (text, ENCODER)}


def exported(name, path, **options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    (sample, settings), kind = (MODELS | TEXT_MODELS)[name], getattr(transformers, name)
    settings = {key: DEEPER.get(key, value) for key, value in settings.items()} | options
    example = sample(2, 7)
    network = ByPosition(kind(kind.config_class(vocab_size=WORDS, use_cache=False, **settings)), list(example))
    axes = {n: {0: "batch"} if sample is images else {0: "batch", 1: f"{n}_length"} for n in example}
    with warnings.catch_warnings(action="ignore"):
        options = {"dynamo": False, "do_constant_folding": False, "dynamic_axes": axes, "input_names": list(example)}
        torch.onnx.export(perturb(network).eval(), tuple(example.values()), str(path), **options)
    return sample


def saved_by(module, *inputs):
    """What a call keeps for its backward pass, apart from the weights."""
    saved, weights = [], {weight.data_ptr() for weight in module.parameters()}
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        module(*inputs)
    return [tensor for tensor in saved if tensor.data_ptr() not in weights]


def assert_recomputing_changes_nothing(path, calls):
    plain, recomputing = OnnxModule(path), OnnxModule(path, recompute=True)
    for inputs in calls:
        distance, where = difference(outcome(recomputing, *inputs), outcome(plain, *inputs))
        assert distance < 1e-3, where


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_recomputing_leaves_the_gradients_of_torchs_networks(name, tmp_path):
    torch.manual_seed(0)
    make, sample = ARCHITECTURES[name]
    path = export(perturb(make()).eval(), sample(EXPORT_BATCH), tmp_path / "in.onnx", "torchscript", fold=False)
    assert_recomputing_changes_nothing(path, [[sample(batch)] for batch in (3, 5, 4)])


@pytest.mark.parametrize("name", MODELS)
def test_recomputing_leaves_the_gradients_of_transformers(name, tmp_path):
    sample = exported(name, path := tmp_path / "in.onnx")
    assert_recomputing_changes_nothing(path, [sample(*shape).values() for shape in ((2, 7), (3, 5), (4, 6))])


@pytest.mark.parametrize(
    ("name", "implementation"), [*((name, None) for name in TEXT_MODELS), ("LlamaForCausalLM", "eager")]
)
def test_long_attention_saves_no_matrix_and_leaves_the_gradients(name, implementation, tmp_path, monkeypatch):
    sample = exported(name, path := tmp_path / "in.onnx", attn_implementation=implementation)
    # The first shape gets a graph of its own, and the second the general one.
    calls = [list(sample(*shape).values()) for shape in ((2, 200), (3, 300))]
    with monkeypatch.context() as untuned:
        untuned.setenv("ORTBRIDGE_TUNING", "0")
        whole = OnnxModule(path)
        expected = [outcome(whole, *inputs) for inputs in calls]
    monkeypatch.setenv("ORTBRIDGE_TUNING", "1")
    module = OnnxModule(path)
    for inputs, wanted in zip(calls, expected, strict=True):
        distance, where = difference(outcome(module, *inputs), wanted)
        assert distance < 1e-3, where
        assert [x.shape for x in saved_by(module, *inputs) if x.ndim > 1 and min(x.shape[-2:]) > 128] == []


def test_what_is_kept_grows_with_the_tokens_and_no_faster(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTBRIDGE_TUNING", "1")
    exported("LlamaForCausalLM", path := tmp_path / "in.onnx")
    plain, recomputing = OnnxModule(path), OnnxModule(path, recompute=True)
    few, many, everything = (
        sum(x.nbytes for x in saved_by(module, *text(1, tokens).values()))
        for module, tokens in ((recomputing, 256), (recomputing, 2560), (plain, 2560))
    )
    assert many <= 10.5 * few
    assert many < everything / 2
