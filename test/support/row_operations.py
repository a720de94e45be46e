"""Operations between linears: those that a kernel can compute row by row, and those that it must leave."""

import torch
import torch.nn.functional as F

WIDTH = 160


class Blocks(torch.nn.Module):
    """Each linear is unquantised, so that no flipped code hides a fault."""

    def __init__(self):
        super().__init__()
        self.linears = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(9))
        self.norm, self.table = torch.nn.LayerNorm(WIDTH), torch.nn.Buffer(torch.randn(5, WIDTH))

    def forward(self, x):
        first, gate, up, down, early, by_heads, by_tokens, masked, halves = self.linears
        residual = x + first(x * x[0, 0].cos() * x[0, 0, 0].exp())
        normed = self.norm(residual)
        y = residual + down(F.silu(gate(normed)) * up(normed))
        sine = x.sin()
        total = sine.sum(1)  # needs `sine` before its linear does
        heads = y.unflatten(-1, (4, -1))
        return (
            y,
            total + early(sine)[:, 0],
            by_heads((heads * heads.square().mean(-1, keepdim=True).rsqrt()).flatten(-2)),
            by_tokens(y + self.table - y.amax(1, keepdim=True)),
            masked(torch.where(kept := y > 0, y, y.amax(-1, keepdim=True))) + kept,
            halves(torch.cat([y, y * y], -1)[..., 80:240].tanh()),
        )
