"""Rows from text files, tables and Hugging Face data sets, as people really save them."""
