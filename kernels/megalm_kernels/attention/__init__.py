"""Attention over the segments of a flat sequence. `candidates` ranks the kernels, and `selection` checks them.

The attribute `megalm_kernels.attention` is the function, so reach these modules with `from ... import ...`.
"""

from megalm_kernels.attention.dispatch import attention

__all__ = ["attention"]
