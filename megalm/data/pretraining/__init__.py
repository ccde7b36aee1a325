"""Tokenized corpora: .bin/.idx and MDS, split, blended and cut into samples."""
