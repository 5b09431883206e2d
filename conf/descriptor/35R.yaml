layer: relu7
scaling: sum
distance: chi_square
