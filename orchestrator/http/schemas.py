"""Types that several routes share."""

import math
from typing import Annotated

from fastapi import Depends, Query
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from fognode.wire.limits import MAX_ID_LENGTH
from pipelines.errors import InputError

MAX_LIST_LENGTH = 1_000

Name = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
RecordId = Annotated[str, Field(min_length=1, max_length=2 * MAX_ID_LENGTH)]
"""An alarm's or an incident's id, which contains a name."""
Timestamp = Annotated[AwareDatetime, Field(strict=False)]
Limit = Annotated[int, Query(ge=1, le=MAX_LIST_LENGTH, description="The most items to return.")]


class RequestBody(BaseModel):
    """Rejects a misspelt key, and a value of another type, such as "false" for a boolean."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


async def parse_time_range(
    since: Annotated[AwareDatetime | None, Query(description="Inclusive.")] = None,
    until: Annotated[AwareDatetime | None, Query(description="Exclusive.")] = None,
) -> tuple[float, float]:
    """Return `since` and `until` as Unix times. A bound that is None becomes infinite."""
    if since and until and since >= until:
        raise InputError(f"`since` must be earlier than `until`; got {since} and {until}")
    return since.timestamp() if since else -math.inf, until.timestamp() if until else math.inf


TimeRange = Annotated[tuple[float, float], Depends(parse_time_range)]


class Summary(BaseModel):
    summary: str = Field(description="What was done, as a sentence.")
