_target_: format2_parts.CosineHead
scale: 16
