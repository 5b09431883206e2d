_target_: format1_parts.CosineHead
scale: 16
