"""Readers, preprocessing, pretraining and fine-tuning data sets, and micro-batch packing."""
