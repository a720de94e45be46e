"""The ATen ops that keep a tensor's elements, by their names without overloads."""

# These take the new shape as a list.
RESHAPES_TO_SHAPE = frozenset({"view", "_unsafe_view", "reshape"})
RESHAPES = RESHAPES_TO_SHAPE | {"_reshape_alias", "flatten", "unflatten", "squeeze", "unsqueeze"}
COPIES = frozenset({"alias", "clone", "contiguous", "detach", "lift_fresh_copy"})
# Their result has the same elements in the same order. The overload `view.dtype` has the same bytes instead.
SAME_ORDER = RESHAPES | COPIES
PERMUTATIONS = frozenset({"t", "transpose", "permute"})
