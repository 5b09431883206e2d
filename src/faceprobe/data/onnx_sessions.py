"""ONNX Runtime sessions, with the library's telemetry disabled."""

import os
from typing import Any


def open_session(model: str | bytes, thread_count: int) -> Any:
    """Return a CPU inference session, which several threads may run concurrently.

    Args:
        model: The path of an ONNX file, or its content.
        thread_count: The number of threads that each operator may use.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this on import.
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # The caller may have imported it earlier.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
