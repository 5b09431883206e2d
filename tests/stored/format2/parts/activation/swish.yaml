_target_: format2_parts.Swish
beta: 1.5
