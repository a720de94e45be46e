"""The marks between which the bodies of `torch.cond` and `while_loop` stand in a flat graph.

Importing this registers their op, which never runs. The marks of the two constructs are, in order:

    IF(condition)  ...  ELSE(the first's results)  ...  END(the second's results)  RESULT...
    WHILE(condition, first values)  CARRIED...  ...  END(next condition, next values)  RESULT...

Each of ELSE, CARRIED, END and RESULT first takes the mark before it that has no `index`.
"""

from __future__ import annotations

import torch
from torch.fx import Node

IF, ELSE, WHILE, CARRIED, END, RESULT = "if", "else", "while", "carried", "end", "result"
NAME = "scaledmm.region"

# A condition is the first tensor. One that follows from sizes alone is `holds`, and then there is no tensor.
torch.library.define("scaledmm::region", "(str role, Tensor[] given, int index, bool holds) -> Tensor")
MARK = torch.ops.scaledmm.region.default
torch.fx.node.has_side_effect(MARK)  # a body may assert


def role_of(node: Node) -> object:
    return node.args[0] if node.target is MARK else None
