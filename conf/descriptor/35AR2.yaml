layer: relu7
activations:
  relu7: {name: ab_relu, alpha: 2}
scaling: sum
distance: chi_square
