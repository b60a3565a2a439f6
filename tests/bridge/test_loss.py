"""`loss=`, and the training loops that expect a model to compute its own."""

import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ortbridge import InputError, OnnxModule
from tests.models import parse, randn

IDS = torch.tensor([[1, 2, 3, 0], [4, 0, 1, 1], [2, 2, 3, 4]])


def tokens_model(pooled=True):
    last = "p = ReduceMean<keepdims=0>(h, one)" if pooled else "p = Identity(h)"
    text = f"""g (int64[B,T] input_ids, int64[B,T] attention_mask) => (float[B,{"T," * (not pooled)}5] logits) {{
        e = Gather(table, input_ids)  m = Cast<to=1>(attention_mask)  n = Unsqueeze(m, two)  k = Mul(e, n)
        h = Tanh(k)  {last}  logits = MatMul(p, head) }}"""
    return parse(text, table=randn(5, 8), head=randn(8, 5), one=[1], two=[2])


def assert_same_loss(module, found, expected):
    assert_close(*[(loss, *torch.autograd.grad(loss, list(module.parameters()))) for loss in (found, expected)])


@pytest.mark.parametrize(
    ("loss", "labels", "reference"),
    [
        ("log", torch.tensor([0, 4, 2]), F.cross_entropy),
        ("log", torch.tensor([0, -100, 2]), F.cross_entropy),
        ("log", torch.tensor(randn(3, 5)).softmax(1), F.cross_entropy),
        ("squared_error", torch.tensor(randn(3, 5)), lambda y, labels: (y - labels).square().sum(1).mean()),
    ],
)
def test_the_loss_is_torchs(loss, labels, reference):
    module = pickle.loads(pickle.dumps(OnnxModule(tokens_model(), loss=loss)))
    result = module(IDS, labels=labels)
    assert list(result) == ["loss", "logits"]
    assert_close(result["logits"], module(IDS))
    assert_same_loss(module, result["loss"], reference(module(IDS), labels))


def test_next_token_returns_the_loss_alone():
    module, labels = OnnxModule(tokens_model(pooled=False), loss="next_token"), IDS.where(IDS != 1, -100)
    result = module(input_ids=IDS, labels=labels)
    assert list(result) == ["loss"]
    assert_same_loss(module, result["loss"], F.cross_entropy(module(IDS)[:, :-1].transpose(1, 2), labels[:, 1:]))


def test_a_loss_for_each_of_several_outputs():
    module = OnnxModule(tokens_model(), outputs=["logits", "p"], loss={"logits": "log", "p": "absolute_error"})
    classes, values = torch.tensor([0, 4, 2]), torch.tensor(randn(3, 8))
    result = module(IDS, labels={"p": values, "logits": classes})
    logits, pooled = module(IDS)
    assert_same_loss(module, result["loss"], F.cross_entropy(logits, classes) + (pooled - values).abs().sum(1).mean())
    with pytest.raises(InputError, match="dict with a tensor for each"):
        module(IDS, labels=classes)


@pytest.mark.parametrize("labels", [torch.tensor([0, 1]), torch.tensor([0]), torch.tensor([0, 1, 5]), [0, 1, 2]])
def test_labels_that_do_not_fit_are_refused(labels):
    with pytest.raises(InputError):
        OnnxModule(tokens_model(), loss="log")(IDS, labels=labels)


def test_labels_need_a_loss_unless_they_are_the_models_own_input():
    with pytest.raises(InputError, match="loss="):
        OnnxModule(tokens_model())(IDS, labels=IDS)
    own = parse("g (float[N] x, float[N] labels) => (float[N] y) { y = Sub(x, labels) }")
    assert OnnxModule(own)(torch.ones(1), labels=torch.zeros(1)) == 1
    with pytest.raises(InputError, match="its own"):
        OnnxModule(own, loss="squared_error")


def test_the_signature_names_the_inputs():
    forward = OnnxModule(tokens_model(), loss="log").forward
    assert list(inspect.signature(forward).parameters) == ["input_ids", "attention_mask", "labels"]


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_transformers_trainer_trains_evaluates_and_resumes(bf16, tmp_path):
    import datasets
    import transformers

    ids = torch.randint(5, (32, 4), generator=torch.Generator().manual_seed(0))
    data = datasets.Dataset.from_dict({"input_ids": ids.tolist(), "label": ids.amax(1).tolist(), "text": ["a"] * 32})

    def trainer():
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=12, save_steps=6, learning_rate=0.1, bf16=bf16, use_cpu=True, report_to=[]
        )
        return transformers.Trainer(
            OnnxModule(tokens_model(), loss="log"),
            arguments,
            train_dataset=data,
            eval_dataset=data,
            compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
        )

    whole, resumed = trainer(), trainer()
    before = whole.evaluate()
    whole.train()
    after = whole.evaluate()
    assert after["eval_loss"] < before["eval_loss"] / 2
    assert after["eval_accuracy"] == (whole.model(ids).argmax(1) == ids.amax(1)).float().mean()
    resumed.train(str(tmp_path / "checkpoint-6"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "log"])
@pytest.mark.parametrize("rows", [3, 2])
def test_labels_that_would_broadcast_are_refused_after_good_ones_too(loss, rows):
    module = OnnxModule(tokens_model(), loss=loss)
    module(IDS, labels=torch.full((3, 5), 0.2))
    with pytest.raises(InputError, match="shape"):
        module(IDS[:rows], labels=torch.full((rows, 1), 0.2))
