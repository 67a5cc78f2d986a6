"""Which part of a photo a job wants, as left, top, right and bottom."""

import math
import random

from ...workloads.common import RESIZED, SIDE

_AREAS = (0.08, 1.0)
_WIDEST = 4 / 3


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """RandomResizedCrop's: ten tries, and then the middle."""
    for _ in range(10):
        area = random.uniform(*_AREAS) * width * height
        ratio = _WIDEST ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            break
    else:
        across, down = min(width, round(height * _WIDEST)), min(height, round(width * _WIDEST))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def centre_box(width: int, height: int) -> tuple[float, float, float, float]:
    """What Resize and CenterCrop would keep, so that no other pixel need be resized."""

    def span(side: int) -> tuple[float, float]:
        resized = RESIZED * side // min(width, height)
        start = round((resized - SIDE) / 2)
        return start * side / resized, (start + SIDE) * side / resized

    (left, right), (top, bottom) = span(width), span(height)
    return left, top, right, bottom
