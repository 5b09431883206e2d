# @package _global_
# Dubey and Chakraborty, Figure 5: ARP against k. The paper draws it for dataset=polyunir.
command: retrieve
dataset:
  duplicates: keep  # as the paper did
descriptors: [35R, 35AR, 35AR2, 35AR5]
ks: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
