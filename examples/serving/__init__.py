"""A small serving engine, the parts of generate.py."""
