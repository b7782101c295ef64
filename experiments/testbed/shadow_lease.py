"""Keeps a campaign's shadow machines alive on a running plant."""

import contextlib
import threading
import uuid
from collections.abc import Generator, Sequence

from fognode.wire.errors import PlantError
from fognode.wire.task_client import TaskClient
from fognode.wire.v1 import fogward_pb2 as pb

LEASE_S = 30.0
RENEWAL_INTERVAL_S = 5.0


@contextlib.contextmanager
def hold_shadow_machines(
    client: TaskClient,
    policies: Sequence[str],
    *,
    has_standby: bool = False,
    include_features: bool = False,
    all_similar: bool = False,
    release: bool = True,
) -> Generator[None]:
    """Give every machine one shadow for each of `policies`, until the context exits.

    `has_standby`, `include_features` and `all_similar` are the fields of `ShadowLease`. The
    gateway removes the shadows, closes their incidents and undoes their mitigations on exit if
    `release` is true, and otherwise `LEASE_S` after the last renewal.
    """
    lease = pb.ShadowLease(
        id=uuid.uuid4().hex,
        lease_s=LEASE_S,
        policies=policies,
        has_standby=has_standby,
        include_features=include_features,
        all_similar=all_similar,
    )
    stopped = threading.Event()

    def renew_until_stopped() -> None:
        while not stopped.wait(RENEWAL_INTERVAL_S):
            with contextlib.suppress(PlantError):  # The next renewal recreates the lease.
                client.lease_shadows(lease, RENEWAL_INTERVAL_S)

    client.lease_shadows(lease)
    thread = threading.Thread(target=renew_until_stopped, name="shadow-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        if release:
            with contextlib.suppress(PlantError):  # The lease then expires.
                client.lease_shadows(pb.ShadowLease(id=lease.id), RENEWAL_INTERVAL_S)
