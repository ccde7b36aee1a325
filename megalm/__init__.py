"""A Megatron-style trainer for GPT and Llama models."""
