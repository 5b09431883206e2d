_target_: format2_parts.SmallNet
