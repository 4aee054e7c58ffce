"""Compile a small subset of Python to LLVM IR, so that the loops round the kernels can be read.

In a `@native` function every value is a 64-bit integer, which may be the address of a record: a
dataclass whose fields are all such words. A field that is annotated as a record or a list holds its
address. The statements are assignment, if, while, for over a range, break, continue and return.
`//` and `%` are for numbers that are not negative, and `and`, `or` and `x if c else y` evaluate all
of their operands.
"""

import ast
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R")

WORD = 8
Field = Annotated[int, "passed by its address"]

_ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "udiv",
    ast.Mod: "urem",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.And: "and",
    ast.Or: "or",
}
_COMPARISONS = {
    ast.Lt: "slt",
    ast.LtE: "sle",
    ast.Gt: "sgt",
    ast.GtE: "sge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}

_bodies: dict[Callable[..., Any], str | None] = {}  # None: written in Python
_inlined: set[Callable[..., Any]] = set()


def native(function: F) -> F:
    _bodies[function] = None
    return function


def inlined(function: F) -> F:
    _inlined.add(native(function))
    return function


def in_ir(body: str) -> Callable[[F], F]:
    """A native function whose body is this IR. It names its parameters as the Python stub does."""

    def record(function: F) -> F:
        _bodies[inlined(function)] = body
        return function

    return record


def record_at(kind: type[R], address: int) -> R:
    """In a native function, the record that lies at an address."""
    raise NotImplementedError


def call(address: int, *arguments: object) -> int:
    """In a native function, call the machine code at an address."""
    raise NotImplementedError


@functools.cache
def fields_of(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


class _Function:
    """Each variable is a stack slot, which LLVM then turns into a register."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.callees: list[Callable[..., Any]] = []
        self._function = function
        self._kinds: dict[str, Any] = get_type_hints(function)
        self._variables = dict.fromkeys(inspect.signature(function).parameters)
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._loops: list[tuple[str, str]] = []  # where continue and break go

    def text(self) -> str:
        function, parameters = self._function, list(self._variables)
        if (body := _bodies[function]) is None:
            self._lines = [f"store i64 %{name}, ptr %{name}.at" for name in parameters]
            definition: Any = ast.parse(inspect.getsource(function)).body[0]
            self._block(definition.body)
            slots = [f"%{name}.at = alloca i64" for name in self._variables]
            body = "\n  ".join([*slots, *self._lines, "ret i64 0"])
        typed = ", ".join(f"i64 %{name}" for name in parameters)
        linkage, hint = ("internal", "alwaysinline") if function in _inlined else ("", "")
        return (
            f"define {linkage} i64 @{function.__name__}({typed}) nounwind {hint} {{\n  {body}\n}}\n"
        )

    def _emit(self, instruction: str) -> str:
        self._lines.append(f"%.{next(self._numbers)} = {instruction}")
        return self._lines[-1].partition(" ")[0]

    def _labels(self, count: int) -> list[str]:
        return [f".{next(self._numbers)}" for _ in range(count)]

    def _jump(self, target: str, then: str | None = None) -> None:
        self._lines += [f"br label %{target}", f"{then or self._labels(1)[0]}:"]

    def _branch(self, test: ast.expr, if_true: str, if_false: str) -> None:
        flag = self._is_true(test)
        self._lines += [f"br i1 {flag}, label %{if_true}, label %{if_false}", f"{if_true}:"]

    def _is_true(self, node: ast.expr) -> str:
        return self._emit(f"icmp ne i64 {self._value(node)}, 0")

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr(value):
                self._value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, typed in zip(targets, list(map(self._typed, values)), strict=True):
                    self._assign(target, *typed)
            case ast.Assign([target], value):
                self._assign(target, *self._typed(value))
            case ast.AugAssign(target, operator, value):
                self._assign(target, self._value(ast.BinOp(target, operator, value)), int)
            case ast.If(test, body, otherwise):
                yes, no, end = self._labels(3)
                self._branch(test, yes, no)
                self._block(body)
                self._jump(end, no)
                self._block(otherwise)
                self._jump(end, end)
            case ast.While(test, body):
                self._loop(test, body, [])
            case ast.For(ast.Name() as counter, ast.Call(ast.Name("range"), bounds), body):
                start, *rest = [ast.Constant(0), *bounds] if len(bounds) == 1 else bounds
                stop, step = (ast.Name(f"range{next(self._numbers)}") for _ in range(2))
                given = [start, *rest, ast.Constant(1)][:3]
                self._statement(ast.Assign([ast.Tuple([counter, stop, step])], ast.Tuple(given)))
                test = ast.Compare(counter, [ast.Lt()], [stop])
                self._loop(test, body, [ast.AugAssign(counter, ast.Add(), step)])
            case ast.Continue() | ast.Break():
                self._jump(self._loops[-1][isinstance(node, ast.Break)])
            case ast.Return(value):
                result = self._value(value) if value else "0"
                self._lines += [f"ret i64 {result}", f"{self._labels(1)[0]}:"]
            case _:
                raise self._refuse(node)

    def _loop(self, test: ast.expr, body: list[ast.stmt], advance: list[ast.stmt]) -> None:
        top, inside, onward, end = self._labels(4)
        self._jump(top, top)
        self._branch(test, inside, end)
        self._loops.append((onward, end))
        self._block(body)
        self._loops.pop()
        self._jump(onward, onward)
        self._block(advance)
        self._jump(top, end)

    def _assign(self, target: ast.expr, value: str, kind: Any) -> None:
        if isinstance(target, ast.Name):
            self._variables[target.id], self._kinds[target.id] = None, kind
            pointer = f"%{target.id}.at"
        else:
            pointer = self._emit(f"inttoptr i64 {self._address(target)[0]} to ptr")
        self._lines.append(f"store i64 {value}, ptr {pointer}")

    def _address(self, node: ast.expr) -> tuple[str, Any]:
        """Of a record's field or a list's item."""
        match node:
            case ast.Attribute(owner, name):
                start, kind = self._typed(owner)
                offset = WORD * list(fields_of(kind)).index(name)
                return self._emit(f"add i64 {start}, {offset}"), fields_of(kind)[name]
            case ast.Subscript(owner, index):
                start, kind = self._typed(owner)
                (item,) = get_args(kind)
                size = WORD * (1 if item is int else len(fields_of(item)))
                skipped = self._emit(f"mul i64 {self._value(index)}, {size}")
                return self._emit(f"add i64 {start}, {skipped}"), item
        raise self._refuse(node)

    def _value(self, node: ast.expr) -> str:
        return self._typed(node)[0]

    def _typed(self, node: ast.expr) -> tuple[str, Any]:
        match node:
            case ast.Constant(int(number)):
                return str(int(number)), int
            case ast.Name(name) if name in self._variables:
                return self._emit(f"load i64, ptr %{name}.at"), self._kinds[name]
            case ast.Name(name):
                return str(int(self._function.__globals__[name])), int
            case ast.Attribute() | ast.Subscript():
                address, kind = self._address(node)
                if isinstance(node, ast.Subscript) and kind is not int:  # a list holds its records
                    return address, kind
                pointer = self._emit(f"inttoptr i64 {address} to ptr")
                return self._emit(f"load i64, ptr {pointer}"), kind
            case ast.BinOp(left, operator, right):
                a, b = self._value(left), self._value(right)
                return self._emit(f"{_ARITHMETIC[type(operator)]} i64 {a}, {b}"), int
            case ast.IfExp(test, if_true, if_false):
                flag, a, b = self._is_true(test), self._value(if_true), self._value(if_false)
                return self._emit(f"select i1 {flag}, i64 {a}, i64 {b}"), int
            case ast.Call(ast.Name(name), arguments):
                return self._call(name, arguments)
        return self._emit(f"zext i1 {self._flag(node)} to i64"), int

    def _flag(self, node: ast.expr) -> str:
        match node:
            case ast.Compare(left, [operator], [right]):
                a, b = self._value(left), self._value(right)
                return self._emit(f"icmp {_COMPARISONS[type(operator)]} i64 {a}, {b}")
            case ast.UnaryOp(ast.Not(), operand):
                return self._emit(f"xor i1 {self._is_true(operand)}, true")
            case ast.BoolOp(operator, operands):
                word, flags = _ARITHMETIC[type(operator)], list(map(self._is_true, operands))
                return functools.reduce(lambda a, b: self._emit(f"{word} i1 {a}, {b}"), flags)
        raise self._refuse(node)

    def _call(self, name: str, arguments: list[ast.expr]) -> tuple[str, Any]:
        scope = self._function.__globals__
        if name == "record_at":
            return self._value(arguments[1]), scope[ast.unparse(arguments[0])]
        if name in ("min", "max"):
            target, values = f"@llvm.s{name}.i64", list(map(self._value, arguments))
        elif name == "call":
            address, *values = map(self._value, arguments)
            target = self._emit(f"inttoptr i64 {address} to ptr")
        else:
            self.callees.append(callee := scope[name])
            parameters = inspect.signature(callee).parameters.values()
            target, values = (
                f"@{name}",
                [
                    self._address(node)[0] if parameter.annotation is Field else self._value(node)
                    for parameter, node in zip(parameters, arguments, strict=True)
                ],
            )
        return self._emit(f"call i64 {target}({', '.join(f'i64 {v}' for v in values)})"), int

    def _refuse(self, node: ast.AST) -> SyntaxError:
        return SyntaxError(f"{self._function.__name__} cannot be native: {ast.unparse(node)}")


def translate(*entry_points: Callable[..., Any]) -> str:
    """A module with these functions and all that they call."""
    texts, waiting = {}, list(entry_points)
    while waiting:
        if (function := waiting.pop()) not in texts:
            translated = _Function(function)
            texts[function] = translated.text()
            waiting += translated.callees
    return "\n".join(texts.values())
