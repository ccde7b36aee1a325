"""`megalm sft`: supervised fine-tuning."""
