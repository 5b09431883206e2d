layer: relu7
activations:
  all: {name: ab_relu, alpha: 1}
scaling: sum
distance: chi_square
