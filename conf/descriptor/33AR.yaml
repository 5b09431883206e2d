layer: relu6
activations:
  relu6: {name: ab_relu, alpha: 1}
scaling: sum
distance: chi_square
