"""Integer arithmetic for the host."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple


def next_power_of_two(a: int) -> int:
    return 1 << max(a - 1, 0).bit_length()
