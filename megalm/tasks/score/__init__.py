"""`megalm score`: runs a reward model or rater over a corpus."""
