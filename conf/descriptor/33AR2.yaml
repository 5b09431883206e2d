layer: relu6
activations:
  relu6: {name: ab_relu, alpha: 2}
scaling: sum
distance: chi_square
