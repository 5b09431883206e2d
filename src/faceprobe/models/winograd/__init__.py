"""Fast 3 x 3 convolutions on a CPU by Winograd's algorithm, for layers with many channels."""
