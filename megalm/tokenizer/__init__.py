"""Loading, choosing and training tokenizers."""
