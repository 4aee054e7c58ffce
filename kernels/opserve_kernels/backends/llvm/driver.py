"""The IR that every kernel shares: the tile loop in driver.ll, and Philox."""

from importlib.resources import files
from string import Template

from opserve_kernels.backends.llvm.render import LANES, splat, vector_of
from opserve_kernels.formula import philox

TILE = 512  # elements; the staged operands of a tile stay in the first-level cache
READ, WRITE, BROADCAST, DRAWS = range(4)

_BLOCKS = 8  # Philox blocks at a time


def _draw_function() -> str:
    """Each 32-bit word sits in a 64-bit lane, where one multiply gives both halves of a product.
    The upper halves hold rubbish between rounds, which the next multiply's mask removes."""
    vector = f"<{_BLOCKS} x i64>"
    low_half, half = "splat (i64 4294967295)", "splat (i64 32)"
    setup = ["%seed.high = lshr i64 %seed, 32", "%stream = lshr i64 %place, 32"]
    setup += splat("%w2.0", "i64", "%place", _BLOCKS) + splat("%w3.0", "i64", "%stream", _BLOCKS)
    loop = ["%position = add i64 %first, %i", "%block = lshr i64 %position, 2"]
    loop += splat("%blocks", "i64", "%block", _BLOCKS)
    loop.append(f"%w0.0 = add {vector} %blocks, {vector_of('i64', list(range(_BLOCKS)))}")
    loop.append(f"%w1.0 = lshr {vector} %w0.0, {half}")
    words = [f"%w{word}.0" for word in range(4)]
    for turn in range(philox.ROUNDS):
        mixed = []
        for side, seed in enumerate(("%seed", "%seed.high")):
            name = f"%r{turn}.{side}"
            setup.append(f"{name}.step = add i64 {seed}, {turn * philox.KEY_STEPS[side]}")
            setup += splat(f"{name}.key", "i64", f"{name}.step", _BLOCKS)
            multiplier = f"splat (i64 {philox.MULTIPLIERS[1 - side]})"
            loop += [
                f"{name}.factor = and {vector} {words[2 - 2 * side]}, {low_half}",
                f"{name}.low = mul {vector} {name}.factor, {multiplier}",
                f"{name}.high = lshr {vector} {name}.low, {half}",
                f"{name}.keyed = xor {vector} {words[1 + 2 * side]}, {name}.key",
                f"{name}.mixed = xor {vector} {name}.high, {name}.keyed",
            ]
            mixed += [f"{name}.mixed", f"{name}.low"]
        words = mixed
    for pair in range(2):
        loop += [
            f"%pair{pair}.low = and {vector} {words[2 * pair]}, {low_half}",
            f"%pair{pair}.high = shl {vector} {words[2 * pair + 1]}, {half}",
            f"%pair{pair} = or {vector} %pair{pair}.low, %pair{pair}.high",
        ]
    order = vector_of("i32", [b + pair * _BLOCKS for b in range(_BLOCKS) for pair in range(2)])
    pairs, draws = f"<{2 * _BLOCKS} x i64>", f"<{4 * _BLOCKS} x i32>"
    newline = "\n  "
    return f"""
; Writes the draws of %count elements from %first, a multiple of 4, by Philox4x32-10.
define internal void @draw(ptr %tile, i64 %seed, i64 %place, i64 %first, i64 %count) nounwind {{
setup:
  {newline.join(setup)}
  br label %loop
loop:
  %i = phi i64 [0, %setup], [%next, %loop]
  {newline.join(loop)}
  %pairs = shufflevector {vector} %pair0, {vector} %pair1, <{2 * _BLOCKS} x i32> {order}
  %words = bitcast {pairs} %pairs to {draws}
  %draws = lshr {draws} %words, splat (i32 {32 - philox.DRAW_BITS})
  %to = getelementptr i32, ptr %tile, i64 %i
  store {draws} %draws, ptr %to, align 32
  %next = add i64 %i, {4 * _BLOCKS}
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %done
done:
  ret void
}}
"""


def driver_source() -> str:
    template = Template((files(__package__) / "driver.ll").read_text())
    return template.substitute(TILE=TILE, LANES=LANES) + _draw_function()
