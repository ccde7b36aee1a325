"""`megalm rater`: trains a quality rater."""
