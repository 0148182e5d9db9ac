"""Weights that several stages of a schedule share, and clipping that counts them once."""
