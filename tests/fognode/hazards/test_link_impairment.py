import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fognode.hazards.link_impairment import (
    MAX_BUFFER_BYTES,
    LinkImpairment,
    sample_retransmission_delay_s,
)
from fognode.wire.v1 import fogward_pb2 as pb
from tests.waiting import wait_until


def generate_messages(sent_times, count, text=""):
    for index in range(count):
        sent_times.append(time.monotonic())
        yield pb.NodeEvents(loaded=[str(index), text])


def get_indices(messages):
    return [int(message.loaded[0]) for message in messages]


def test_latency_and_loss_delay_every_message_and_keep_order():
    link, sent_times = LinkImpairment(np.random.default_rng(0)), []
    link.latency.renew(0.05, 600)
    link.loss.renew(0.05, 600)
    received = [
        (message, time.monotonic())
        for message in link.delay_messages(generate_messages(sent_times, 40))
    ]
    messages, received_times = zip(*received, strict=True)
    delays_s = np.subtract(received_times, sent_times)
    assert get_indices(messages) == list(range(40))
    assert delays_s.min() >= 0.05
    assert delays_s.max() >= 0.25


def test_delayed_messages_are_pipelined_in_bounded_buffer_and_released_when_lease_ends():
    link, sent_times = LinkImpairment(np.random.default_rng(0)), []
    link.latency.renew(600, 600)
    messages = generate_messages(sent_times, 30, "x" * (MAX_BUFFER_BYTES // 8))
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(get_indices, link.delay_messages(messages))
        try:
            wait_until(lambda: len(sent_times) >= 9)
            time.sleep(0.1)
            assert len(sent_times) == 9  # Eight are buffered, and one waits to be sent.
        finally:
            link.latency.renew(600, 0)
    assert received.result() == list(range(30))


@pytest.mark.parametrize("loss_rate", [0, 0.1, 0.5])
def test_retransmission_delay_backs_off_as_in_tcp(loss_rate):
    rng = np.random.default_rng(0)
    counts = Counter(round(sample_retransmission_delay_s(loss_rate, rng), 1) for _ in range(4000))
    tail_counts = itertools.accumulate(counts[delay_s] for delay_s in (3.0, 1.4, 0.6, 0.2, 0))
    expected = [loss_rate**loss_count for loss_count in (4, 3, 2, 1, 0)]
    assert [count / 4000 for count in tail_counts] == pytest.approx(expected, abs=0.025)
