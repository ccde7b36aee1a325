"""Drop-in replacements for other trainers' scripts. "Upstream" is the trainer whose flags a module translates."""
