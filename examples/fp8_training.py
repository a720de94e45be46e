"""Trains an MLP in FP8 with torchao and scaledmm, beside the same model in eager PyTorch."""

import copy

import torch
from torchao.float8 import convert_to_float8_training

torch.manual_seed(0)
teacher = torch.nn.Linear(128, 64).requires_grad_(False)
mlp = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64))
convert_to_float8_training(mlp)
batches = [torch.randn(tokens, 128) for tokens in (96, 304, 48, 160) * 10]


def train(model):
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for x in batches:
        torch._dynamo.mark_dynamic(x, 0)  # one compile serves every number of tokens
        loss = torch.nn.functional.mse_loss(model(x), teacher(x))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


eager = train(copy.deepcopy(mlp))
compiled = train(torch.compile(mlp, backend="scaledmm"))
print("step  eager   compiled")
for step in range(0, len(batches), 8):
    print(f"{step:4}  {eager[step]:.4f}  {compiled[step]:.4f}")
