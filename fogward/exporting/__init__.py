"""`fogward.export`: builds a bundle from a model object in the user's Python process.

That process may have its own `pipelines` or `experiments` package, which may define the model's
class. Therefore only `worker`, which runs in a subprocess, imports Fogward's.
"""

import os

# The exporters can import ONNX Runtime, which sends telemetry unless this is set before the import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
