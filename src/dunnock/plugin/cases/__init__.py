"""The one table of cases that every back end must pass.

Vectors hold 4, 8 or 16 floats, and a register tile is up to 8 rows by 4 vectors. Dynamic cases run every size round
those edges on one kernel; fixed sizes make kernels of their own, and so are listed apart.
"""

from dunnock.plugin.cases import (
    attention,
    chains,
    detection,
    elementwise,
    movement,
    products,
    quantized,
    reductions,
    windows,
)
from dunnock.plugin.cases.gradients import BACKWARD_CASES

CASES = {
    name.replace(" ", ""): each
    for module in (elementwise, movement, products, windows, reductions, chains, attention, detection)
    for family in module.FAMILIES
    for name, each in family()
}
QUANTIZED_CASES = {name: each for family in quantized.FAMILIES for name, each in family()}
ALL_CASES = CASES | QUANTIZED_CASES | {f"gradient-of-{name}": each for name, each in BACKWARD_CASES.items()}
