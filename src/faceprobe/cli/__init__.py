"""The `faceprobe` command line: argument parsing, help text, and printing of results and errors."""
