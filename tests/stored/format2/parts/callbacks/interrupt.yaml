interrupt:
  _target_: format2_parts.Interrupt
