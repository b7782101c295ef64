"""Calls a Ray actor by name, so that a replacement on another Ray node can take over."""

import asyncio
from collections.abc import Callable
from typing import Any, Concatenate

from orchestrator.serving.ray_runtime import ray

_LOOKUP_INTERVAL_S = 0.5


class ActorUnavailableError(Exception):
    """The call may or may not have run. The next call looks up the actor's name again."""


class NamedActorClient[A]:
    def __init__(self, name: str) -> None:
        self._name = name
        self._actor: Any = None

    async def call_method[**P, R](
        self, method: Callable[Concatenate[A, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call `method` on the actor with no timeout, and return its result.

        Raise `ActorUnavailableError` if the actor dies or is replaced: a call to a lost Ray node
        would otherwise hang.
        """
        try:
            self._actor = self._actor or await self._find_actor()
            remote = getattr(self._actor, method.__name__).remote
            reply: asyncio.Future[R] = asyncio.ensure_future(remote(*args, **kwargs))
            try:
                while not (await asyncio.wait([reply], timeout=_LOOKUP_INTERVAL_S))[0]:
                    if await self._find_actor() != self._actor:
                        raise ActorUnavailableError(f"{self._name} was replaced")
            finally:
                reply.cancel()
            return reply.result()
        except ray.exceptions.RayTaskError:
            raise
        except (ray.exceptions.RayError, ActorUnavailableError) as error:
            self._actor = None
            raise ActorUnavailableError(str(error)) from error

    async def _find_actor(self) -> Any:
        try:
            return await asyncio.to_thread(ray.get_actor, self._name)
        except ValueError:
            raise ActorUnavailableError(f"{self._name} is being replaced") from None
