"""The entry point of `python -m faceprobe`."""

from faceprobe.cli.main import main

if __name__ == "__main__":
    main()
