"""Attention variants: their definition, their sources, and the ops that those compile to."""
