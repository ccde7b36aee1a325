"""Settings as frozen dataclasses, and their validation."""
