"""Small versions of well-known architectures, and both of torch's ways to export them."""

import warnings

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import networks


class UNet(nn.Module):
    """Goes up once by ConvTranspose and once by interpolation, as both are common."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self.block(3, 4), self.block(4, 8), self.block(8, 16)])
        self.widen = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.up = nn.ModuleList([self.block(16, 8), self.block(12, 4)])
        self.head = nn.Conv2d(4, 2, 1)

    @staticmethod
    def block(before, after):
        return nn.Sequential(
            networks.conv_norm(before, after, 3),
            nn.ReLU(),
            nn.Conv2d(after, after, 3, padding=1),
            nn.GroupNorm(2, after),
            nn.SiLU(),
        )

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](F.max_pool2d(fine, 2))
        coarse = self.down[2](F.avg_pool2d(middle, 2))
        x = self.up[0](torch.cat([self.widen(coarse), middle], 1))
        return self.head(self.up[1](torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), fine], 1)))


class ViT(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, stride=4)
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, 17, width))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 2, 32, 0, "gelu", batch_first=True, norm_first=True) for _ in range(2))
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 5)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.head(self.norm(self.layers(x))[:, 0])


class GPT2(nn.Module):
    """One causal block between the embeddings and a head that shares their table."""

    def __init__(self, width=16):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(11, width), nn.Embedding(12, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        batch, length, width = x.shape
        parts = self.qkv(self.norms[0](x)).split(width, 2)
        heads = [part.view(batch, length, 4, -1).transpose(1, 2) for part in parts]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).reshape(batch, length, width))
        x = x + self.mlp(self.norms[1](x))
        return F.linear(self.norms[2](x), self.tokens.weight)


# name -> (the network, its input for a batch size)
ARCHITECTURES = {
    "resnet18": (lambda: networks.resnet18(16, 10), lambda n: torch.randn(n, 3, 40, 40)),
    "mobilenet": (lambda: networks.depthwise(8, 16, classes=5), lambda n: 4 * torch.randn(n, 3, 18, 18)),
    "unet": (UNet, lambda n: torch.randn(n, 3, 12, 16)),
    "vit": (ViT, lambda n: torch.randn(n, 3, 16, 16)),
    "gpt2": (GPT2, lambda n: torch.randint(11, (n, 7))),
    "bilstm": (lambda: networks.Tagger(5, 6, 2, bidirectional=True), lambda n: torch.randn(n, 7, 5)),
}


def export(network, example, path, exporter, *, fold):
    if exporter == "dynamo":
        options = {"dynamo": True, "optimize": fold, "dynamic_shapes": [{0: "batch"}], "verbose": False}
    else:
        options = {"dynamo": False, "do_constant_folding": fold, "dynamic_axes": {"X": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (example,), str(path), input_names=["X"], **options)
    return path
