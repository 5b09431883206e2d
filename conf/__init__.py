"""The configuration groups, shipped as `faceprobe.conf`."""
