"""What happens between training steps. The base class is in training/loop.py."""
