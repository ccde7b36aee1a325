"""The commands, and the parser that is generated from their settings."""
