"""torchao's activation quantisation, recognised in the FX graph and replaced by one `quantise` op."""

from __future__ import annotations

from scaledmm.importer.trace import Trace


def fuse_quantisers(trace: Trace) -> None:
    """Leaves alone whatever it does not recognise."""
