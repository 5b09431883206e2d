_target_: format1_parts.Swish
beta: 1.5
