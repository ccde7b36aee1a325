"""Attention over the segments of a flat sequence. `dispatch` chooses among the kernels in the other modules.

The attribute `megalm_kernels.attention` is the function, so reach these modules with `from ... import ...`.
"""

from megalm_kernels.attention.dispatch import attention, describe

__all__ = ["attention", "describe"]
