layer: relu6
scaling: sum
distance: chi_square
