from helpers.recordios import MAGIC, UnpackedRecord, aws, dmlc, mxnet, record, tensor


def seeds() -> list[bytes]:
    sparse = tensor([1, -2], "int32", keys=[5, 1], shape=[2, 3])
    image = tensor([b"\xff", "é".encode()], "bytes", content_type="image/png")
    groups = [
        [record({"x": tensor([n, 0.5])}, {"y": tensor([n], "float64")}) for n in range(3)],
        [record({"x": sparse}), record({"x": tensor(shape=[3])}), record({"x": {}})],
        [record({"x": sparse}, cls=UnpackedRecord), b"", record({"i": image}, uid="a")],
        [record({"x": tensor(shape=[2**40, 2**40])}), record({"x": tensor([1e300], "float64")})],
        [mxnet(1.0, 1, MAGIC + b"image"), mxnet([1.0, 2.0], 2), mxnet(0.0, 3, MAGIC * 2)],
    ]
    found = []
    for payloads in groups:
        bare = b"".join(bytes([len(payload)]) + payload for payload in payloads)
        found += [bytes([0x21, 0, *[choice] * 4]) + bare for choice in (0, 2, 0x38, 0xC3)]
        found.append(bytes([0x22, 0, 0, 0, 0, 0]) + b"".join(map(dmlc, payloads)))
        found.append(bytes([0x0C, 0, 0, 0, 0, 0]) + b"".join(aws(p, [3, 8]) for p in payloads))
    return found
