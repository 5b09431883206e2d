layer: relu5_3
activations:
  relu5_3: {name: ab_relu, alpha: 1}
scaling: sum
distance: chi_square
