# User code logs at INFO and above, and libraries at WARNING. hydra.verbose shows more.
version: 1
disable_existing_loggers: false
formatters:
  plain:
    format: '%(message)s'
handlers:
  console:
    class: logging.StreamHandler
    formatter: plain
    stream: ext://sys.stdout
root:
  level: INFO
  handlers: [console]
loggers:
  HYDRA: &quiet {level: WARNING}
  hydra: *quiet
  hydra_plugins: *quiet
  submitit: *quiet
  fontTools: *quiet
  httpx: *quiet
  httpx2: *quiet
  matplotlib: *quiet
  timm: *quiet
  onnx_ir: *quiet
  onnxscript: *quiet
