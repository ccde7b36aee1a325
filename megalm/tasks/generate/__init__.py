"""`megalm generate`: samples text."""
