"""`megalm pretrain`."""
