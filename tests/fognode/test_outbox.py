"""An outbox yields its messages in order, merged up to `COALESCE_BYTES`."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from fognode.wire.limits import COALESCE_BYTES
from fognode.wire.outbox import AsyncOutbox, ThreadOutbox
from fognode.wire.v1 import fogward_pb2 as pb

SIZES = st.lists(st.sampled_from([0, COALESCE_BYTES // 3, COALESCE_BYTES]), min_size=1)


def fill_outbox(outbox, sizes):
    for index, size in enumerate(sizes):
        outbox.put(pb.NodeCommands(pings=[index]), size)
    return outbox


def record_message(messages, message, outbox, sizes):
    messages.append(list(message.pings))
    if messages[-1][-1] == len(sizes) - 1:
        outbox.close()


@given(SIZES)
def test_outboxes_merge_up_to_limit_and_keep_order(sizes):
    thread_messages, async_messages = [], []
    for message in (outbox := fill_outbox(ThreadOutbox(), sizes)):
        record_message(thread_messages, message, outbox, sizes)

    async def read_outbox(outbox):
        async for message in outbox:
            record_message(async_messages, message, outbox, sizes)

    asyncio.run(read_outbox(fill_outbox(AsyncOutbox(), sizes)))
    assert thread_messages == async_messages
    assert [index for message in thread_messages for index in message] == list(range(len(sizes)))
    assert all(
        sum(sizes[index] for index in message[:-1]) < COALESCE_BYTES for message in thread_messages
    )
    assert all(
        sum(sizes[index] for index in message) > COALESCE_BYTES / 2
        for message in thread_messages[:-1]
    )


def test_closed_outbox_drops_queued_messages():
    outbox = fill_outbox(ThreadOutbox(), [0, 0])
    outbox.close()
    assert list(outbox) == []
