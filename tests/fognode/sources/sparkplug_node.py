"""A simulated Sparkplug B edge node, which writes the protobuf wire format by hand.

It shares no message definition with the decoder, so a wrong field number fails a test.
"""

import struct

START_MS = 1_710_000_000_000
INT16, INT64, DOUBLE, BOOLEAN, TEMPLATE, FLOAT_ARRAY = 2, 4, 10, 11, 19, 30


def _encode_varint(number):
    content = b""
    while number > 127:
        content, number = content + bytes([number & 127 | 128]), number >> 7
    return content + bytes([number])


def encode_field(number, value):
    if isinstance(value, int):
        return _encode_varint(number << 3) + _encode_varint(value)
    if isinstance(value, float):
        return _encode_varint(number << 3 | 1) + struct.pack("<d", value)
    content = value.encode() if isinstance(value, str) else value
    return _encode_varint(number << 3 | 2) + _encode_varint(len(content)) + content


def encode_metric(value, name=None, alias=None, datatype=None, quality=None, other_fields=b""):
    """`value` may be bytes that hold an encoded field."""
    header = zip((1, 2, 4), (name, alias, datatype), strict=True)
    content = b"".join(encode_field(*field) for field in header if field[1] is not None)
    if quality is not None:
        property_value = encode_field(1, 3) + encode_field(3, quality)
        content += encode_field(9, encode_field(1, "Quality") + encode_field(2, property_value))
    if not isinstance(value, bytes):
        number = {type(None): 7, bool: 14, float: 13, int: 10}[type(value)]
        value = encode_field(
            number, True if value is None else value % 2**32 if number == 10 else value
        )
    return encode_field(2, content + value + other_fields)


class EdgeNode:
    """Each method returns a message as (topic, payload), with the next sequence number."""

    def __init__(self):
        self.aliases, self.session_number, self._sequence_number = {}, 0, 0

    def publish_node_birth(self, second=0):
        self.aliases, self._sequence_number = {}, 0
        return self.publish("NBIRTH", "", second, [self._encode_session_number()])

    def publish_birth(self, device, second, **values):
        metrics = []
        for name, value in values.items():
            alias = self.aliases[device, name] = len(self.aliases)
            datatype = {bool: BOOLEAN, int: INT16}.get(type(value), DOUBLE)
            last_change = encode_field(3, START_MS - 86_400_000)
            metrics.append(
                encode_metric(value, f"Inputs/{name}", alias, datatype, None, last_change)
            )
        return self.publish("DBIRTH", device, second, metrics)

    def publish_data(self, device, second, quality=None, other_fields=b"", **values):
        metrics = [
            encode_metric(value, None, self.aliases[device, name], None, quality, other_fields)
            for name, value in values.items()
        ]
        return self.publish("DDATA", device, second, metrics)

    def publish_node_death(self):
        return "spBv1.0/hall/NDEATH/edge", self._encode_session_number()

    def publish(self, message_type, device, second, metrics=()):
        fields = encode_field(1, START_MS + round(1000 * second)), *metrics
        payload = b"".join(fields) + encode_field(3, self._sequence_number)
        self._sequence_number = (self._sequence_number + 1) % 256
        return f"spBv1.0/hall/{message_type}/edge/{device}".rstrip("/"), payload

    def _encode_session_number(self):
        return encode_metric(encode_field(11, self.session_number), "bdSeq", datatype=INT64)
