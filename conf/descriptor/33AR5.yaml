layer: relu6
activations:
  relu6: {name: ab_relu, alpha: 5}
scaling: sum
distance: chi_square
