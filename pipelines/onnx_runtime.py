"""The only module that imports ONNX Runtime, whose telemetry must be disabled before import."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def open_session(model: bytes) -> onnxruntime.InferenceSession:
    """Return a single-threaded session with spin-waiting off, so CPU metrics reflect real load."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False  # An arena retains the memory of the largest batch.
    options.log_severity_level = 4  # Fatal only: every logged error is also raised.
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
