"""Internal. The operators, a module for each family."""

from dunnock.ir.graph import Value
from dunnock.ops.elementwise import apply

Value.apply = apply
