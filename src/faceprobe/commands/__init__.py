"""The implementation of each `faceprobe` command, one module each, and their shared helpers."""
