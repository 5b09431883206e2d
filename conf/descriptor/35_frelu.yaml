layer: relu7
activations:
  relu7: {name: frelu, bias: 0.2}
scaling: sum
distance: chi_square
