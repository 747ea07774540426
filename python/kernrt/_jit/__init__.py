"""Compiles, caches and loads ops that libkernrt.so does not hold."""
