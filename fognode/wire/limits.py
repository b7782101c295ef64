"""Protocol limits that the gateway and its peers both enforce."""

MAX_TENSOR_BYTES = 32 << 20
MAX_TASK_WINDOWS = 10_000
MAX_ID_LENGTH = 200
MAX_NAME_LENGTH = 100
MAX_COLUMNS = 10_000
MAX_TIMEOUT_S = 3600.0
MAX_LEASE_S = 3600.0

COALESCE_BYTES = 2 << 20
"""Queued messages are merged until they reach this size."""

MAX_MESSAGE_BYTES = 4 * MAX_TENSOR_BYTES + 2 * COALESCE_BYTES
"""A task has up to four tensors: its windows, its standby windows, and a context for each."""

CHUNK_BYTES = 256 << 10
