"""Fused operations for transformer training, each in a torch version and a Triton version."""

from megalm_kernels.attention import attention
from megalm_kernels.choice import Kernels, select
from megalm_kernels.segments import Segments
from megalm_kernels.vocab import VocabShard

__all__ = ["Kernels", "Segments", "VocabShard", "attention", "select"]
