"""The DeepSpeed back end: ZeRO stages 0 to 3 and offload, under our own pipeline."""
