layer: relu5_3
scaling: sum
distance: chi_square
