"""`TensorId`: the name of one of a column's outputs."""

import re
from dataclasses import dataclass

CONTROL, VALUES, OFFSETS, MASK = -1, 0, 1, 2

_INDEXED = re.compile(r"(.+):([0-9]+)", re.DOTALL)


@dataclass(frozen=True)
class TensorId:
    """One output of a column, in TensorFlow's notation.

    Index 0 is the values, 1 a ragged column's offsets, 2 the validity mask, and 3 and up the
    offsets of deeper lists. -1, written `^name`, is a column that is read but not delivered.

    >>> TensorId.parse("tags:1")
    TensorId(name='tags', index=1)
    >>> str(TensorId("tags")), str(TensorId("weight", -1))
    ('tags:0', '^weight')
    """

    name: str
    index: int = VALUES

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or type(self.index) is not int:
            raise TypeError(f"TensorId takes a str and an int, not {self.name!r}, {self.index!r}.")
        if self.index < CONTROL:
            raise ValueError(f"A TensorId's index is -1 or more, not {self.index}.")
        if _split(str(self)) != (self.name, self.index):
            raise ValueError(
                f"{self!r} can't be written: {str(self)!r} means another id. Rename the column."
            )

    @classmethod
    def parse(cls, text: str) -> "TensorId":
        """Read `name:digits`, else `^name`, else a plain name.

        >>> TensorId.parse("a:b:3"), TensorId.parse("a:b")
        (TensorId(name='a:b', index=3), TensorId(name='a:b', index=0))
        """
        return cls(*_split(text))

    def __str__(self) -> str:
        if self.index == CONTROL:
            return f"^{self.name}"
        # ":0" would parse as a name.
        return f"{self.name}:{self.index}" if self.name else ""


def _split(text: str) -> tuple[str, int]:
    if match := _INDEXED.fullmatch(text):
        return match[1], int(match[2])
    if text.startswith("^"):
        return text[1:], CONTROL
    return text, VALUES
