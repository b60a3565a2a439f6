"""The networks of the benchmarks, in plain torch."""

import itertools
import warnings

import torch
from torch import nn


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class ManyWeights(nn.Module):
    """So little arithmetic that only the cost per operator and per weight shows."""

    def __init__(self, terms):
        super().__init__()
        self.terms = nn.ParameterList(torch.randn(3, 1) for _ in range(terms))
        self.scale = nn.Parameter(torch.randn(1, 2))
        self.shift = nn.Parameter(torch.randn(1, 2))
        # Indexing a ParameterList costs more than these products, which would flatter the other side.
        self._terms = tuple(self.terms)

    def forward(self, x):
        total = torch.sigmoid(x @ self._terms[0])
        for weight in self._terms[1:]:
            total = total + torch.sigmoid(x @ weight)
        return total * self.scale + self.shift


def conv_norm(before, after, kernel, stride=1, groups=1):
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after))


def classifier_head(channels, classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


class Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.body = nn.Sequential(conv_norm(before, after, 3, stride), nn.ReLU(True), conv_norm(after, after, 3))
        self.shortcut = conv_norm(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu_(self.body(x) + self.shortcut(x))


def resnet18(width=64, classes=1000):
    layers = [conv_norm(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for before, after in itertools.pairwise([width, width, 2 * width, 4 * width, 8 * width]):
        layers += [Residual(before, after, after // before), Residual(after, after, 1)]
    return nn.Sequential(*layers, classifier_head(8 * width, classes))


class InvertedResidual(nn.Module):
    """MobileNetV2's block: widen, filter each channel by itself, narrow."""

    def __init__(self, before, after, stride, widening=4):
        super().__init__()
        inner = before * widening
        self.body = nn.Sequential(
            conv_norm(before, inner, 1),
            nn.ReLU6(True),
            conv_norm(inner, inner, 3, stride, groups=inner),
            nn.ReLU6(True),
            conv_norm(inner, after, 1),
        )
        self.keeps_shape = before == after and stride == 1

    def forward(self, x):
        return x + self.body(x) if self.keeps_shape else self.body(x)


def depthwise(*channels, classes=100):
    layers = [conv_norm(3, channels[0], 3, 2), nn.ReLU6(True)]
    for before, after in itertools.pairwise(channels):
        layers += [InvertedResidual(before, after, 2), InvertedResidual(after, after, 1)]
    return nn.Sequential(*layers, classifier_head(channels[-1], classes))


class Tagger(nn.Module):
    """An LSTM with a linear layer on every step."""

    def __init__(self, features, hidden, layers, bidirectional=False, tags=10):
        super().__init__()
        self.lstm = nn.LSTM(features, hidden, layers, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(hidden * (1 + bidirectional), tags)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


class MiniLM(nn.Module):
    """The pretrained encoder in transformers, without the pooler that its ONNX file lacks."""

    def __init__(self):
        from transformers import BertModel
        from transformers.utils import logging

        super().__init__()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.bert = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.bert(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)[0]


@torch.no_grad()
def perturb(network):
    """Make every tensor unique: exporters merge equal ones, such as fresh scales and variances."""
    for tensor in network.state_dict().values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor += 0.1 * torch.randn_like(tensor)
    return network


def export(network, example, path):
    """With a dynamic batch and no folding, so that BatchNorm stays and the weights are torch's own."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (example,),
            str(path),
            input_names=["X"],
            output_names=["Y"],
            dynamic_axes={"X": {0: "batch"}, "Y": {0: "batch"}},
            opset_version=18,
            do_constant_folding=False,
            dynamo=False,
        )
