"""Small models, written as they usually are. They know nothing of tilepick."""

from rigs.pytorch import draw, torch

nn, F = torch.nn, torch.nn.functional


def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, each, bias=False) for each in (width, 64, 64, width))

    def forward(self, x, cos, sin):
        q, k, v = (layer(x).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = nn.Linear(width, 192, bias=False), nn.Linear(width, 192, bias=False)
        self.down = nn.Linear(192, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Decoder(nn.Module):
    """One layer of a Llama."""

    def __init__(self, width=128):
        super().__init__()
        self.first_norm, self.attention = nn.RMSNorm(width, 1e-5), Attention(width)
        self.second_norm, self.mlp = nn.RMSNorm(width, 1e-5), Mlp(width)

    def forward(self, x, cos, sin):
        x = x + self.attention(self.first_norm(x), cos, sin)
        return x + self.mlp(self.second_norm(x))


def normed(inputs, outputs, side):
    norm = nn.BatchNorm2d(outputs)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return nn.Sequential(nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False), norm)


class Residual(nn.Module):
    """One block of a ResNet, and a layer after it."""

    def __init__(self, width=16):
        super().__init__()
        self.first, self.second = normed(width, width, 3), normed(width, width, 1)
        self.relu, self.last = nn.ReLU(inplace=True), nn.Conv2d(width, 8, 3, stride=2)

    def forward(self, x):
        y = self.second(self.relu(self.first(x)))
        y += x
        return self.last(self.relu(y))


def build(name, device="cpu", layout=torch.channels_last):
    """A model in bf16, and its arguments."""
    if name == "resnet":
        x = draw(2, 16, 9, 9, device=device).contiguous(memory_format=layout)
        return Residual().to(device, torch.bfloat16, memory_format=layout).eval(), (x,)
    angles = torch.randn(24, 32, device=device).repeat(1, 2)
    inputs = (draw(2, 24, 128, device=device), angles.cos().bfloat16(), angles.sin().bfloat16())
    return Decoder().to(device, torch.bfloat16).eval(), inputs
