"""The families of cases. Each aims at some paths, and leaves the views and sizes to chance."""

from tests.backends.paths.cases.moving import (
    assemble,
    gather,
    index_check,
    scatter,
    top_k,
    write_rows,
)
from tests.backends.paths.cases.passes import (
    attention,
    elementwise,
    mixture,
    reduction,
    rows,
    spare_rows,
    update,
)
from tests.backends.paths.cases.products import narrow, product, running_sum
from tests.backends.paths.cases.whole_ops import attend, op

FAMILIES = {
    family.__name__: family
    for family in (
        running_sum,
        *(product, narrow, elementwise, reduction, rows, spare_rows, attention, attend),
        *(gather, scatter, write_rows, top_k, index_check, assemble, update, mixture, op),
    )
}
