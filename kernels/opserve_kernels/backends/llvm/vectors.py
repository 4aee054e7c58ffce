"""Vector IR that the kernel renderer and the Philox renderer share."""

# Several registers wide: the independent chains hide the latency of a long polynomial.
LANES = 32


def splat(name: str, element: str, value: str, lanes: int) -> list[str]:
    vector = f"<{lanes} x {element}>"
    return [
        f"{name}.one = insertelement {vector} poison, {element} {value}, i32 0",
        f"{name} = shufflevector {vector} {name}.one, {vector} poison, "
        f"<{lanes} x i32> zeroinitializer",
    ]


def vector_of(element: str, values: list[int]) -> str:
    return "<" + ", ".join(f"{element} {value}" for value in values) + ">"
