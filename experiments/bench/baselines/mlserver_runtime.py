"""The model class that MLServer loads.

MLServer runs on an older interpreter, which cannot import Fogward. This module therefore imports
only MLServer and the standard library, and runs the guard in a child process (`guard_process.py`).
"""

import importlib
import multiprocessing
import subprocess
from typing import Any

mlserver: Any = importlib.import_module("mlserver")


class GuardRuntime(mlserver.MLModel):  # type: ignore[misc]
    """Passes each task and its reply as bytes, which avoids MLServer's slow tensor codecs."""

    async def load(self) -> bool:
        self._connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            command = [*self.settings.parameters.extra["command"], str(descriptor)]
            self._process = subprocess.Popen(command, pass_fds=[descriptor])
        self._connection.recv_bytes()  # Sent when the bundle is loaded.
        return True

    async def predict(self, payload: Any) -> Any:
        (body,) = payload.inputs[0].data
        self._connection.send_bytes(body)
        output = mlserver.types.ResponseOutput(
            name="prediction", shape=[1], datatype="BYTES", data=[self._connection.recv_bytes()]
        )
        return mlserver.types.InferenceResponse(model_name=self.name, outputs=[output])
