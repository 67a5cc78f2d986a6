"""An independent RecordIO writer and parser, and SageMaker's Record on the protobuf package."""

import struct
from math import prod

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

MAGIC = bytes.fromhex("0a23d7ce")
_F = descriptor_pb2.FieldDescriptorProto


def part(payload, flag=0, pad=b"\0"):
    header = MAGIC + struct.pack("<I", flag << 29 | len(payload))
    return header + payload + pad * (-len(payload) % 4)


def parts(pieces):
    if len(pieces) == 1:
        return part(pieces[0])
    return b"".join(map(part, pieces, [1, *[2] * (len(pieces) - 2), 3]))


def dmlc(payload):
    """Cut at each aligned magic number, which is dropped."""
    cuts = [at for at in range(0, len(payload), 4) if payload[at : at + 4] == MAGIC]
    starts = [0, *(at + 4 for at in cuts)]
    return parts([payload[a:b] for a, b in zip(starts, [*cuts, None], strict=True)])


def aws(payload, cuts=()):
    return parts([payload[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])


def parse(data, glue=b""):
    records, pieces, at = [], [], 0
    while at < len(data):
        magic, word = struct.unpack_from("<4sI", data, at)
        assert magic == MAGIC
        flag, size = divmod(word, 2**29)
        pieces.append(data[at + 8 : at + 8 + size])
        at += 8 + size + -size % 4
        if flag in (0, 3):
            records.append(glue.join(pieces))
            pieces = []
    return records


def mxnet(label, id, image=b"", id2=0):
    if isinstance(label, list):
        return struct.pack(f"<IfQQ{len(label)}f", len(label), 0, id, id2, *label) + image
    return struct.pack("<IfQQ", 0, label, id, id2) + image


def _record_class(packed):
    file = descriptor_pb2.FileDescriptorProto(name="record.proto", syntax="proto2")

    def add(message, name, number, type, repeated=False, **more):
        label = _F.LABEL_REPEATED if repeated else _F.LABEL_OPTIONAL
        more |= {"type_name": type} if isinstance(type, str) else {"type": type}
        message.field.add(name=name, number=number, label=label, **more)
        return message

    new = file.message_type.add
    value = new(name="Value")
    value.oneof_decl.add(name="value")
    kinds = {"float32": (2, _F.TYPE_FLOAT), "float64": (3, _F.TYPE_DOUBLE), "int32": (7, 5)}
    for kind, (number, type) in kinds.items():
        tensor = add(new(name=kind.title()), "values", 1, type, True, options={"packed": packed})
        add(tensor, "keys", 2, _F.TYPE_UINT64, True, options={"packed": packed})
        add(tensor, "shape", 3, _F.TYPE_UINT64, True, options={"packed": packed})
        add(value, kind, number, f".{kind.title()}", oneof_index=0)
    add(add(new(name="Bytes"), "values", 1, _F.TYPE_BYTES, True), "content_type", 2, _F.TYPE_STRING)
    add(value, "bytes", 9, ".Bytes", oneof_index=0)
    record = new(name="Record")
    for number, name in enumerate(("features", "label"), 1):
        entry = record.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
        add(add(entry, "key", 1, _F.TYPE_STRING), "value", 2, ".Value")
        add(record, name, number, f".Record.{entry.name}", True)
    for number, name in enumerate(("uid", "metadata", "configuration"), 3):
        add(record, name, number, _F.TYPE_STRING)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Record"))


Record, UnpackedRecord = _record_class(True), _record_class(False)


def tensor(values=(), kind="float32", **more):
    return {kind: {"values": values, **more}}


def record(features=None, label=None, cls=Record, **strings):
    return cls(features=features, label=label, **strings).SerializeToString(deterministic=True)


def dense_row(payload):
    """A Record's tensors as protobuf reads them, expanded, by column name."""
    message, row = Record.FromString(payload), {}
    for prefix, entries in (("", message.features), ("label_", message.label)):
        for key, value in entries.items():
            found = getattr(value, value.WhichOneof("value"))
            cells = list(found.values)
            if found.keys or (found.shape and not cells):
                placed = dict(zip(found.keys, cells, strict=True))
                cells = [placed.get(at, 0) for at in range(prod(found.shape))]
            row[prefix + key] = cells
    return row
