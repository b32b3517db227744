"""The cases of torch_end_to_end.py: Transformers' and torchvision's own classes, with random weights.

The decoders have few layers and no vocabulary GEMM, which beside so few would weigh far more than it does.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN3_30B = {
    "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
}  # fmt: skip
TOY = {
    "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
    "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_hidden_layers": 1, "image_size": 32,
}  # fmt: skip
VOCABULARY = 1024


class Forward(nn.Module):
    """A model's first output."""

    def __init__(self, model, **keywords):
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, *inputs):
        return self.model(*inputs, **self.keywords)[0]


class Decode(nn.Module):
    """One step over a full static cache, which is rewound so that the step can be replayed."""

    def __init__(self, model, batch, context):
        super().__init__()
        self.model = model
        config, like = model.config, next(model.parameters())
        self.cache = transformers.StaticCache(config, context)
        for at in range(config.num_hidden_layers):
            history = like.new_empty(2, batch, config.num_key_value_heads, context - 1, config.head_dim).normal_()
            self.cache.update(*history, at)

    def forward(self, ids):
        output = self.model(ids, past_key_values=self.cache, use_cache=True)[0]
        for layer in self.cache.layers:  # not by setting it, which would make the mask a constant
            layer.cumulative_length.sub_(1)
        return output

    def float(self):
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys.float(), layer.values.float()
        return super().float()


def _model(name, options, **sizes):
    sizes |= TOY if options.small else {}
    config = transformers.AutoConfig.for_model(name, vocab_size=VOCABULARY, pad_token_id=0, **sizes)
    return transformers.AutoModel.from_config(config, dtype=torch.bfloat16)


def _ids(*shape):
    return torch.randint(1, VOCABULARY, shape)


def _decode(batch, options):
    model = _model("llama", options, num_hidden_layers=options.layers, **LLAMA_8B)
    return Decode(model, batch, options.context), (_ids(batch, 1),)


def _prefill(tokens, options):
    model = _model("llama", options, num_hidden_layers=options.layers, **LLAMA_8B)
    return Forward(model, use_cache=False), (_ids(1, tokens),)


def _bert(batch, options):
    """BERT-base on sequences of up to 128 tokens, padded."""
    mask = torch.arange(128) < torch.randint(32, 129, (batch, 1))
    return Forward(_model("bert", options)), (_ids(batch, 128), mask.long())


def _vit(batch, options):
    model = _model("vit", options)
    side = model.config.image_size
    return Forward(model), (torch.randn(batch, 3, side, side, dtype=torch.bfloat16),)


def _resnet(batch, options):
    """As it ships: with its batch norms, and the channels first."""
    from torchvision.models import resnet

    model, side = (resnet.ResNet(resnet.Bottleneck, [1] * 4), 32) if options.small else (resnet.resnet50(), 224)
    for block in model.modules():
        if isinstance(block, resnet.Bottleneck):  # or random weights would overflow
            nn.init.constant_(block.bn3.weight, 0.25)
    return model.half(), (torch.randn(batch, 3, side, side, dtype=torch.float16),)


def _moe(tokens, options):
    model = _model("qwen3_moe", options, num_hidden_layers=options.layers // 2, **QWEN3_30B)
    return Forward(model, use_cache=False), (_ids(1, tokens),)


def _train(tokens, options):
    model = _model("llama", options, num_hidden_layers=options.layers, **LLAMA_1B)
    return Forward(model, use_cache=False), (_ids(4, tokens // 4),)


@dataclass(frozen=True)
class Kind:
    build: Callable  # from a size and the options to a module and its arguments
    size: int  # sequences or images; for prefill, moe and train, tokens
    target: float  # over plain torch.compile
    trains: bool = False


KINDS = {
    "decode": Kind(_decode, 8, 1.15),
    "prefill": Kind(_prefill, 2048, 1.08),
    "bert": Kind(_bert, 32, 1.1),
    "vit": Kind(_vit, 32, 1.1),
    "resnet": Kind(_resnet, 32, 1.2),
    "moe": Kind(_moe, 512, 1.3),
    "train": Kind(_train, 4096, 1.05, trains=True),
}


def build(case, options, device):
    """Of a name such as `decode` or `decode-32`: its kind, its module and the module's arguments."""
    name, _, size = case.partition("-")
    kind = KINDS[name]
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        module, inputs = kind.build(int(size or (8 if options.small else kind.size)), options)
    return kind, module.train(kind.trains), inputs
