"""Benchmarks of faceprobe against baselines. Each measurement runs in a separate process.

A part is a module with a `main`. Its sizes are module constants that are read at call time, so
that tests/commands/test_benchmarks.py can patch them and run the part in seconds.
"""
