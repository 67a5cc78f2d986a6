"""Small inputs for csv.cpp: flags, width less one, first kind, frame size, and then the text."""

ROWS = [
    b"1234567890123456,10,0\n7,255,4294967295\n",
    b"1,-23456789012,007\n18446744073709551615,,NA\r\n",
    b'1.5,-2e-300,true\n"1,5",0.1234567890123456789012,inf\n',
    b'"a\nb","c""d",\xc3\xa9\n\n"e"f,g"h,\xff\n',
    b'"stray\tb\tc"\n"x\ty"\t1\t2\n',
    b'"a \\"b\\"", "1,234.5"::c\\,d,,\n',
]


def seeds() -> list[bytes]:
    return [
        bytes([flags, 2 + 24 * (kind - 1), kind, 9]) + rows * 6
        for rows in ROWS
        for flags in (0, 5, 104)
        for kind in (1, 5, 8, 11)
    ]
