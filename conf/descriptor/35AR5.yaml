layer: relu7
activations:
  relu7: {name: ab_relu, alpha: 5}
scaling: sum
distance: chi_square
