"""The models and their inputs. All but the diffusion transformer have their published weights, and real inputs."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim
from whole_models import samples


@dataclass
class Workload:
    model: nn.Module  # in float32
    inputs: dict[str, tuple[torch.Tensor, ...]]  # by the name of their row in the table; the first is exported
    calibration: list[tuple[torch.Tensor, ...]]  # other inputs of the same kind
    dynamic_shapes: object = None
    trials: list[tuple[torch.Tensor, ...]] | None = None  # for the distance, in place of the timed inputs
    convolutional: bool = False

    @property
    def example(self):
        return next(iter(self.inputs.values()))


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        return self.model(x, **({} if mask is None else {"attention_mask": mask})).last_hidden_state


def _text_encoder(label, name, model, sizes):
    inputs = {f"{label} {batch} x {length}": samples.tokens(name, batch, length) for batch, length in sizes}
    batch, length = (8, 128) if len(sizes) > 1 else sizes[0]  # a peer's model is static too
    rows = samples.tokens(name, 48 * 128 // length, length, calibration=True)
    calibration = list(zip(*(x.split(batch) for x in rows), strict=True))
    dynamic_shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},) * 2 if len(sizes) > 1 else None
    return Workload(Hidden(model), inputs, calibration, dynamic_shapes)


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    return _text_encoder("MiniLM", name, model, [(32, 64), (1, 16), (1, 512)])


def distilbert():
    name = "distilbert/distilbert-base-uncased"
    return _text_encoder("DistilBERT", name, transformers.AutoModel.from_pretrained(name), [(8, 128)])


def t5():
    name = "google/flan-t5-small"
    return _text_encoder("flan-t5-small's encoder", name, transformers.T5EncoderModel.from_pretrained(name), [(1, 256)])


def vit():
    model = transformers.AutoModel.from_pretrained("google/vit-base-patch16-224", add_pooling_layer=False)
    first, *others = ((photograph,) for photograph in samples.photographs(224))
    return Workload(Hidden(model), {"ViT-base": first}, others)


class Logits(Hidden):
    def forward(self, x):
        return self.model(x).logits


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    trials, calibration = ([(crop,) for crop in samples.crops(224, calibration)] for calibration in (False, True))
    return Workload(Logits(model), {"ResNet-50": trials[0]}, calibration, trials=trials, convolutional=True)


def whisper():
    name = "openai/whisper-tiny"
    inputs = {"Whisper-tiny's encoder": (samples.speech(name, "Front_*.wav"),)}
    calibration = [(samples.speech(name, pattern),) for pattern in ("Rear_*.wav", "Side_*.wav")]
    return Workload(Hidden(transformers.AutoModel.from_pretrained(name).encoder), inputs, calibration)


class DiffusionBlock(nn.Module):
    """Attention and an MLP, each after a layer norm that the conditioning shifts and scales."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.modulation = heads, nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x, conditioning):
        terms = self.modulation(F.silu(conditioning))[:, None].chunk(6, -1)
        for branch, (shift, scale, gate) in (self.attend, terms[:3]), (self.mlp, terms[3:]):
            x = x + gate * branch(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        return x

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class DiffusionTransformer(nn.Module):
    def __init__(self, width=768, heads=12, depth=12):
        super().__init__()
        self.patches, self.head = nn.Conv2d(4, width, 2, 2), nn.Linear(width, 32)
        self.blocks = nn.ModuleList(DiffusionBlock(width, heads) for _ in range(depth))

    def forward(self, latent, conditioning):
        x = self.patches(latent).flatten(2).transpose(1, 2).contiguous()
        return self.head(functools.reduce(lambda x, block: block(x, conditioning), self.blocks, x))


def dit():
    first, *others = ((torch.randn(1, 4, 64, 64), torch.randn(1, 768)) for _ in range(3))
    return Workload(DiffusionTransformer(), {"DiT-B/2, 1,024 tokens": first}, others)


MODELS = {load.__name__: load for load in (minilm, distilbert, t5, vit, whisper, dit, resnet)}
