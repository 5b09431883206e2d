layer: relu7
activations:
  relu7: {name: sigmoid}
scaling: sum
distance: chi_square
