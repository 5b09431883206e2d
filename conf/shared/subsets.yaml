# @package _global_
# For the commands that can also score subgroups and degraded probes; see docs/verification.md.
subgroup: null  # a column of the manifest or the pair list, such as sex
degradations: null  # any of [blur,low_resolution,occlusion,jpeg,darkness], or NAME:STRENGTH
