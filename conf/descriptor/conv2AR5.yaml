layer: conv2
activations:
  conv2.relu: {name: ab_relu, alpha: 5}
scaling: sum
distance: chi_square
