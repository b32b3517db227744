"""The models of torch_end_to_end.py, written as they usually are. They know nothing of tilepick."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class LlamaShape:
    """Llama 3.1 8B's, but for the number of layers."""

    layers: int = 4
    width: int = 4096
    inner: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128


def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


class LlamaAttention(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.head_dim = shape.head_dim
        self.q_proj = nn.Linear(shape.width, shape.heads * shape.head_dim, bias=False)
        self.k_proj = nn.Linear(shape.width, shape.kv_heads * shape.head_dim, bias=False)
        self.v_proj = nn.Linear(shape.width, shape.kv_heads * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.heads * shape.head_dim, shape.width, bias=False)

    def forward(self, x, cos, sin, cache):
        batch, tokens, _ = x.shape
        q = self.q_proj(x).view(batch, tokens, -1, self.head_dim).transpose(1, 2)
        k = self.k_proj(x).view(batch, tokens, -1, self.head_dim).transpose(1, 2)
        v = self.v_proj(x).view(batch, tokens, -1, self.head_dim).transpose(1, 2)
        keys, values = cache
        keys[:, :, -tokens:] = rotate(k, cos, sin)
        values[:, :, -tokens:] = v
        mixed = functional.scaled_dot_product_attention(
            rotate(q, cos, sin), keys, values, is_causal=tokens > 1, enable_gqa=True
        )
        return self.o_proj(mixed.transpose(1, 2).reshape(batch, tokens, -1))


class LlamaMlp(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.gate_proj = nn.Linear(shape.width, shape.inner, bias=False)
        self.up_proj = nn.Linear(shape.width, shape.inner, bias=False)
        self.down_proj = nn.Linear(shape.inner, shape.width, bias=False)
        self.act_fn = nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class LlamaLayer(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.input_norm, self.attention = nn.RMSNorm(shape.width, 1e-5), LlamaAttention(shape)
        self.mlp_norm, self.mlp = nn.RMSNorm(shape.width, 1e-5), LlamaMlp(shape)

    def forward(self, x, cos, sin, cache):
        x = x + self.attention(self.input_norm(x), cos, sin, cache)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    """The layers alone: beside so few of them the vocabulary's GEMM would weigh far more than it does."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        self.layers = nn.ModuleList(LlamaLayer(shape) for _ in range(shape.layers))

    def forward(self, x, cos, sin, caches):
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, cos, sin, cache)
        return x

    def inputs(self, batch, tokens, context):
        """For the last `tokens` of `context`: all of them, or one."""
        shape, like = self.shape, next(self.parameters())
        kind = {"dtype": like.dtype, "device": like.device}
        frequencies = 500_000 ** -(torch.arange(0, shape.head_dim, 2) / shape.head_dim)
        angles = torch.outer(torch.arange(context - tokens, context), frequencies).repeat(1, 2)
        caches = torch.randn(shape.layers, 2, batch, shape.kv_heads, context, shape.head_dim, **kind)
        x = torch.randn(batch, tokens, shape.width, **kind)
        return x, angles.cos().to(**kind), angles.sin().to(**kind), [tuple(cache) for cache in caches]


def folded(inputs, outputs, side, stride=1, gain=1.0):
    """A convolution with its batch norm folded in, which leaves a bias."""
    layer = nn.Conv2d(inputs, outputs, side, stride, side // 2)
    nn.init.normal_(layer.weight, std=gain * (2 / (inputs * side * side)) ** 0.5)
    return layer


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.conv1, self.bn1 = folded(inputs, width, 1), nn.Identity()
        self.conv2, self.bn2 = folded(width, width, 3, stride), nn.Identity()
        self.conv3, self.bn3 = folded(width, 4 * width, 1, gain=0.25), nn.Identity()
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if stride > 1 or inputs != 4 * width:
            self.downsample = nn.Sequential(folded(inputs, 4 * width, 1, stride), nn.Identity())

    def forward(self, x):
        identity = x
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.relu(self.bn2(self.conv2(out)))
        out = self.bn3(self.conv3(out))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


class ResNet(nn.Module):
    """By default ResNet-50, with the stride on the 3x3 convolutions as in torchvision."""

    def __init__(self, depths=(3, 4, 6, 3), width=64):
        super().__init__()
        self.conv1, self.bn1 = folded(3, width, 7, 2), nn.Identity()
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        blocks, inputs = [], width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                blocks.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
                inputs = 4 * width << stage
        self.blocks = nn.Sequential(*blocks)
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(inputs, 1000)

    def forward(self, x):
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        return self.fc(torch.flatten(self.avgpool(self.blocks(x)), 1))

    def inputs(self, batch, side):
        like = self.conv1.weight
        x = torch.randn(batch, 3, side, side, dtype=like.dtype, device=like.device)
        return (x.contiguous(memory_format=torch.channels_last),)
