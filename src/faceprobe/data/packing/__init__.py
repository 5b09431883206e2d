"""Conversion of data sets and pair lists to InsightFace's `.rec` and `.bin` files."""
