# @package _global_
# For a report, and for the sweeps that end with one.
baseline: null  # the method to compare the others against, such as ab_relu; default: inferred
metric: null  # the metrics to compare; default: each command's headline metrics
display_names: {}  # labels for components and data sets in reports, as in {ab_relu: Ours}
columns: null  # of the main table, as in lfw,cfp_fp,average,flops; default: all benchmarks and costs
rows: null  # its methods, in order; default: all
