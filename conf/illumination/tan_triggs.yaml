method: tan_triggs
gamma: 0.2
inner_sigma: 1.0
outer_sigma: 2.0
exponent: 0.1
limit: 10.0
