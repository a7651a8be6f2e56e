"""A format as a user writes one: blocks of numbers, each after its count."""

import struct

import torchbucket as tb


def blocks_of(*blocks):
    return b"".join(struct.pack(f"<{len(block) + 1}I", len(block), *block) for block in blocks)


class Blocks(tb.Format):
    name = "blocks"
    include = "*.blocks"

    def __init__(self, scale=1):
        self.scale = scale

    def find_chunks(self, file):
        while head := file.read(4):
            (count,) = struct.unpack("<I", head)
            yield file.tell(), 4 * count, count, file.uri.rpartition("/")[2]
            file.seek(4 * count, 1)

    def decode(self, data, chunk):
        numbers = struct.unpack(f"<{chunk.rows}I", data)
        return [{"n": n * self.scale, "file": chunk.note} for n in numbers]
