_target_: format1_parts.SmallNet
