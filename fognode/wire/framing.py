"""Frames that carry a protobuf message with its tensors' raw bytes, and their two gRPC streams.

Protobuf would copy a tensor three times at each end of each hop, which costs more than TLS does. A
frame is the blobs, then the message, then each blob's length and the blob count as little-endian
uint32.
"""

import itertools
import struct
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import grpc
from google.protobuf.message import DecodeError, Message

from fognode.wire.v1 import fogward_pb2 as pb

type Blob = bytes | memoryview

SERVICE_NAME = "fognode.wire.v1.Streams"
MAX_BLOBS = 40_000


class Frame[M: Message]:
    message_type: ClassVar[Any]

    def __init__(self, message: M | None = None, blobs: Sequence[Blob] = ()) -> None:
        self.message: M = self.message_type() if message is None else message
        self.blobs = list(blobs)

    def MergeFrom(self, other: Self) -> None:
        self.message.MergeFrom(other.message)
        self.blobs += other.blobs

    def to_bytes(self) -> bytes:
        lengths = struct.pack(f"<{len(self.blobs) + 1}I", *map(len, self.blobs), len(self.blobs))
        return b"".join([*self.blobs, self.message.SerializeToString(), lengths])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse a frame, or raise `DecodeError`. Its blobs are views of `data`."""
        blob_count, view = int.from_bytes(data[-4:], "little"), memoryview(data)
        if blob_count > MAX_BLOBS or (message_end := len(data) - 4 * (blob_count + 1)) < 0:
            raise DecodeError(
                f"a message of {len(data):,} bytes cannot have {blob_count:,} tensors"
            )
        offsets = [
            0,
            *itertools.accumulate(struct.unpack_from(f"<{blob_count}I", data, message_end)),
        ]
        if offsets[-1] > message_end:
            raise DecodeError("a message is shorter than its tensors")
        blobs = [view[start:end] for start, end in itertools.pairwise(offsets)]
        return cls(cls.message_type.FromString(data[offsets[-1] : message_end]), blobs)


class TaskFrame(Frame[pb.TaskBatch]):
    """Has two blobs per task: its windows, then its standby windows or an empty blob."""

    message_type = pb.TaskBatch


class NodeCommandFrame(Frame[pb.NodeCommands]):
    """Has one blob per inference request."""

    message_type = pb.NodeCommands


def create_submit_stub(channel: grpc.Channel | grpc.aio.Channel) -> Any:
    return channel.stream_stream(
        f"/{SERVICE_NAME}/Submit", TaskFrame.to_bytes, pb.ResultBatch.FromString
    )


def create_attach_stub(channel: grpc.Channel | grpc.aio.Channel) -> Any:
    method = f"/{SERVICE_NAME}/Attach"
    return channel.stream_stream(
        method, pb.NodeEvents.SerializeToString, NodeCommandFrame.from_bytes
    )


def create_stream_handlers(submit: Any, attach: Any) -> grpc.GenericRpcHandler:
    create_handler = grpc.stream_stream_rpc_method_handler
    methods: dict[str, Any] = {
        "Submit": create_handler(submit, TaskFrame.from_bytes, pb.ResultBatch.SerializeToString),
        "Attach": create_handler(attach, pb.NodeEvents.FromString, NodeCommandFrame.to_bytes),
    }
    return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)
