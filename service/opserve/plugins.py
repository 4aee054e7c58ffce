"""Load the operator's plug-in files.

Each file runs once, in this process, and its formulas are recorded as plain data, called recipes.
Workers are sent those, so they compute what this process checked, whatever becomes of the file or
of anything that it imports.
"""

import contextlib
import re
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

from opserve.problems import StartError
from opserve.schema.envelopes import OpFields, is_v2_parameter
from opserve_kernels.errors import quote
from opserve_kernels.ir.formula.derivative import primitives_with_gradients
from opserve_kernels.ir.formula.terms import as_formula
from opserve_kernels.ir.formula.values import FormulaError
from opserve_kernels.ops.elementwise import Elementwise, collecting, op_of
from opserve_kernels.ops.recipe import Recipe, recipe_of
from opserve_kernels.ops.registry import Registry, builtin_ops

MOST_PRIMITIVES = 4000  # with more, a kernel would take too long to compile
_OP_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_REQUEST_FIELDS = (*OpFields.model_fields, "inputs")


def load(paths: Iterable[Path]) -> tuple[Recipe, ...]:
    """Load the files, and return their recipes sorted by name. A broken file raises StartError."""
    owners = dict.fromkeys(builtin_ops(), "a built-in op")
    recipes = []
    for path in {path.resolve(): path for path in paths}.values():
        for defined in _run(path):
            code = defined.function.__code__
            place = f"{code.co_filename}, line {code.co_firstlineno}"
            with _blaming(path, place):
                recipe = _checked(defined)
                if owner := owners.get(recipe.name):
                    raise FormulaError(f"the name {recipe.name} is taken by {owner}")
            owners[recipe.name] = f"the op at {place}"
            recipes.append(recipe)
    return tuple(sorted(recipes, key=lambda recipe: recipe.name))


def ops_with(recipes: Iterable[Recipe]) -> Registry:
    """The built-in ops and these."""
    added = [op_of(recipe) for recipe in recipes]
    return Registry([*builtin_ops().values(), *added]) if added else builtin_ops()


@contextlib.contextmanager
def _blaming(path: Path, place: str) -> Iterator[None]:
    """Report an error with the plug-in's line that was running, or else with `place`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == str(path)]
        cause = str(error)
        if isinstance(error, SyntaxError) and error.filename == str(path):
            lines, cause = [error.lineno or 1], error.msg
        if not isinstance(error, FormulaError):
            cause = f"{type(error).__name__}: {cause}".removesuffix(": ")
        place = f"{path}, line {lines[-1]}" if lines else place
        raise StartError(f"{place}: {cause}") from None


def _run(path: Path) -> list[Elementwise]:
    try:
        source = path.read_bytes()  # from bytes, Python itself deals with a BOM or an encoding
    except OSError as error:
        raise StartError(f"{path}: cannot read this plug-in: {error.strerror}") from None
    module = types.ModuleType(f"opserve_plugin_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    with _blaming(path, str(path)), collecting() as defined:
        exec(compile(source, str(path), "exec"), vars(module))
    if not defined:
        raise StartError(f"{path}: expected a function with @elementwise above it, got none")
    return defined


def _checked(defined: Elementwise) -> Recipe:
    if defined != Elementwise(defined.function):
        raise FormulaError("in a plug-in, @elementwise takes no options")
    recipe = recipe_of(defined.function)
    if not _OP_NAME.fullmatch(recipe.name):
        raise FormulaError(
            "expected a name of up to 64 ASCII letters, digits and _, starting with a letter, "
            f"got {quote(recipe.name)}"
        )
    if recipe.name.endswith("_grad"):
        raise FormulaError(f"{recipe.name}: names that end in _grad are kept for derived gradients")
    for name, _ in recipe.attrs:
        if name in _REQUEST_FIELDS or is_v2_parameter(name):
            raise FormulaError(f"{name}: requests have a field of this name, so choose another")
    inputs, attrs = len(recipe.inputs), len(recipe.attrs)
    size = primitives_with_gradients(as_formula(recipe.terms), inputs, attrs, MOST_PRIMITIVES)
    if size > MOST_PRIMITIVES:
        raise FormulaError(
            f"the formula is too large: with its gradients it has over {MOST_PRIMITIVES} "
            "arithmetic steps; split it into several ops"
        )
    return recipe
