"""An independent TFRecord writer and parser, on the protobuf and crc32c packages."""

import struct

from crc32c import crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_F = descriptor_pb2.FieldDescriptorProto


def _classes():
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def add(message, name, number, type, repeated=False, **more):
        label = _F.LABEL_REPEATED if repeated else _F.LABEL_OPTIONAL
        more |= {"type_name": type} if isinstance(type, str) else {"type": type}
        message.field.add(name=name, number=number, label=label, **more)
        return message

    new = file.message_type.add
    feature = new(name="Feature")
    feature.oneof_decl.add(name="kind")
    kinds = {"Bytes": _F.TYPE_BYTES, "Float": _F.TYPE_FLOAT, "Int64": _F.TYPE_INT64}
    for number, (kind, type) in enumerate(kinds.items(), 1):
        add(new(name=f"{kind}List"), "value", 1, type, True)
        add(feature, f"{kind.lower()}_list", number, f".{kind}List", oneof_index=0)
    add(new(name="FeatureList"), "feature", 1, ".Feature", True)
    for value, name in (("Feature", "feature"), ("FeatureList", "feature_list")):
        owner = new(name=f"{value}s")
        entry = owner.nested_type.add(name=f"{value}Entry", options={"map_entry": True})
        add(add(entry, "key", 1, _F.TYPE_STRING), "value", 2, f".{value}")
        add(owner, name, 1, f".{value}s.{value}Entry", True)
    add(new(name="Example"), "features", 1, ".Features")
    sequence = add(new(name="SequenceExample"), "context", 1, ".Features")
    add(sequence, "feature_lists", 2, ".FeatureLists")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    names = ("Example", "SequenceExample")
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


Example, SequenceExample = _classes()


def _fill(feature, values):
    feature.SetInParent()
    if isinstance(values, type):
        kind, values = values, []
    elif values is None:
        return
    else:
        values = values if isinstance(values, list) else [values]
        kind = type(values[0])
    held = getattr(feature, {int: "int64_list", float: "float_list", bytes: "bytes_list"}[kind])
    held.SetInParent()
    held.value.extend(values)


def example(features, feature_lists=None):
    """A payload. A feature is a value, a list, None (no kind), or int, float or bytes (empty)."""
    message = SequenceExample()  # whose context is numbered as an Example's features
    for key, values in features.items():
        _fill(message.context.feature[key], values)
    for key, steps in (feature_lists or {}).items():
        held = message.feature_lists.feature_list[key]
        for values in steps:
            _fill(held.feature.add(), values)
    return message.SerializeToString(deterministic=True)


def parse(payload):
    """A payload's features and feature lists, as one dict of lists."""

    def values(feature):
        kind = feature.WhichOneof("kind")
        return kind and list(getattr(feature, kind).value)

    message = SequenceExample.FromString(payload)
    row = {key: values(feature) for key, feature in message.context.feature.items()}
    lists = message.feature_lists.feature_list
    return row | {key: [values(step) for step in held.feature] for key, held in lists.items()}


def masked_crc(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def write(path, payloads):
    path.write_bytes(b"".join(map(record, payloads)))
    return path


def payloads(data):
    """The payloads in a sound file's bytes."""
    at = 0
    while at < len(data):
        (size,) = struct.unpack_from("<Q", data, at)
        yield data[at + 12 : at + 12 + size]
        at += size + 16
