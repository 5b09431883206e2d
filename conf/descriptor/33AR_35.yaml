layer: relu7
activations:
  relu6: {name: ab_relu, alpha: 1}
scaling: sum
distance: chi_square
