"""Encodes and decodes the payloads of Sparkplug B, version 3.0.

Only the fields that a subscriber needs are declared, with the specification's field numbers.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from fognode.sources.payload_walker import MAX_ENTRIES
from pipelines.errors import InputError

_FIELDS_BY_MESSAGE = {
    "Payload": "uint64 timestamp 1, Metric[] metrics 2, uint64 seq 3",
    "Metric": "string name 1, uint64 alias 2, uint64 timestamp 3, uint32 datatype 4, "
    "bool is_historical 5, bool is_null 7, PropertySet properties 9, uint32 int_value 10, "
    "uint64 long_value 11, float float_value 12, double double_value 13, bool boolean_value 14, "
    "string string_value 15, bytes bytes_value 16, Template template_value 18",
    "Template": "Metric[] metrics 2, bool is_definition 5",
    "PropertySet": "string[] keys 1, PropertyValue[] values 2",
    "PropertyValue": "uint32 int_value 3, uint64 long_value 4, string string_value 8",
}
"""Each field as `TYPE NAME NUMBER`."""
_BOOLEAN_DATATYPE = 11
_SIGNED_BITS_BY_DATATYPE = {1: 8, 2: 16, 3: 32, 4: 64}
"""Signed integers are sent in unsigned fields, as two's complement."""
_ARRAY_DTYPES = dict(
    enumerate(["<i1", "<i2", "<i4", "<i8", "<u1", "<u2", "<u4", "<u8", "<f4", "<f8"], start=22)
)


def _build_payload_class() -> Any:
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="sparkplug_b.proto", syntax="proto2")
    for message_name, declarations in _FIELDS_BY_MESSAGE.items():
        message = file.message_type.add(name=message_name)
        for declared_type, name, number in map(str.split, declarations.split(",")):
            field = message.field.add(name=name, number=int(number))
            type_name = declared_type.removesuffix("[]")
            is_repeated = type_name != declared_type
            field.label = field_proto.LABEL_REPEATED if is_repeated else field_proto.LABEL_OPTIONAL
            if type_name in _FIELDS_BY_MESSAGE:
                field.type, field.type_name = field_proto.TYPE_MESSAGE, f".{type_name}"
            else:
                field.type = field_proto.Type.Value(f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Payload"))


Payload = _build_payload_class()


class Metric(NamedTuple):
    name: str
    """For a member of a template instance, `INSTANCE/MEMBER`."""
    message: Any


def decode_payload(content: bytes) -> Any:
    try:
        payload = Payload.FromString(content)
    except DecodeError as error:
        raise InputError(f"it is not a Sparkplug B payload ({error})") from None
    if len(payload.metrics) > MAX_ENTRIES:
        raise InputError(f"it is over the limit of {MAX_ENTRIES:,} metrics: split it")
    return payload


def encode_rebirth_request(time_ms: int) -> bytes:
    metric = {"name": "Node Control/Rebirth", "datatype": _BOOLEAN_DATATYPE, "boolean_value": True}
    payload = Payload(timestamp=time_ms, metrics=[metric | {"timestamp": time_ms}])
    return bytes(payload.SerializeToString())


def iter_metrics(
    messages: Sequence[Any], names_by_alias: Mapping[int, str], prefix: str = ""
) -> Iterator[Metric]:
    """Yield `messages` and their template members. The name is "" if its alias is unknown."""
    for message in messages:
        if message.name and isinstance(message.name, str):  # Invalid UTF-8 is decoded as bytes.
            name = prefix + message.name
        else:
            name = names_by_alias.get(message.alias, "") if message.HasField("alias") else ""
        if not message.template_value.is_definition:
            yield Metric(name, message)
            if name:
                yield from iter_metrics(message.template_value.metrics, names_by_alias, f"{name}/")


def get_metric_value(message: Any, birth_datatype: int) -> Any:
    """Return the value of the metric `message`: a scalar, a list, or None if it has none."""
    datatype = message.datatype or birth_datatype
    value = None if message.is_null else _get_value_field(message)
    if isinstance(value, bytes):
        if (dtype := _ARRAY_DTYPES.get(datatype)) is None or len(value) % np.dtype(dtype).itemsize:
            return None
        return np.frombuffer(value, dtype).tolist()
    if type(value) is int and (bits := _SIGNED_BITS_BY_DATATYPE.get(datatype)):
        return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
    return value


def get_metric_quality(message: Any) -> Any:
    """Return the `Quality` property of the metric `message`, or None."""
    for key, value in zip(message.properties.keys, message.properties.values, strict=False):
        if key.lower() == "quality":
            return _get_value_field(value)
    return None


def _get_value_field(message: Any) -> Any:
    values = (
        value
        for field, value in message.ListFields()
        if field.name.endswith("_value") and field.message_type is None
    )
    return next(values, None)
