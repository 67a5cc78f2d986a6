"""Tasks that only use memory. Workers import this."""

import mmap
from dataclasses import dataclass

BLOCK_BYTES = 1 << 20


@dataclass
class Fill:
    """Writes to new blocks. Its result has them, and the bytes of pages that were still zero."""

    blocks: int
    value: int = 1
    ring: str = "chunks"

    def run(self, context):
        blocks, fresh = [], 0
        for _ in range(self.blocks):
            block, data = getattr(context, self.ring).take(BLOCK_BYTES)
            fresh += mmap.PAGESIZE * int((data[:: mmap.PAGESIZE] == 0).sum())
            data[:] = self.value
            blocks.append(block)
        return blocks, fresh
