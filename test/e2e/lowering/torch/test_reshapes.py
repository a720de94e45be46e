import torch

import scaledmm


class Heads(torch.nn.Module):
    def forward(self, ids, x):
        batch, tokens = ids.shape
        merged = x.view(batch, 2, tokens, 8).transpose(1, 2).reshape(batch, tokens, -1)
        rows = merged.reshape(-1, 16) * 2
        narrow = x.to(torch.float8_e4m3fn).view(batch, -1, 4).float()
        return merged, rows.view(batch, tokens, 2, 8), x.view(tokens, batch, 16) + 1, (x > 0).view(batch, -1), narrow


def inputs(batch, tokens):
    x = torch.randn(batch, 2, tokens, 8, generator=torch.Generator().manual_seed(0))
    return torch.zeros(batch, tokens), x.bfloat16()


def test_reshapes_with_several_dynamic_sizes():
    batch, tokens = torch.export.Dim("batch"), torch.export.Dim("tokens")
    model = scaledmm.compile(Heads(), inputs(3, 4), dynamic_shapes=({0: batch, 1: tokens}, {0: batch, 2: tokens}))
    for args in (inputs(2, 5), inputs(7, 3)):
        torch.testing.assert_close(model(*args), Heads()(*args), rtol=0, atol=0)
