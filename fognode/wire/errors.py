"""The exception that clients, agents and the gateway share."""


class PlantError(Exception):
    """A task or an RPC was rejected, or ended without a result. `code` identifies the cause."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
