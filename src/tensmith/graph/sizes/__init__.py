"""Symbolic integers: tensor sizes, and the index arithmetic of kernels.

A size is an `int` or a `Sym`, a polynomial over atoms. Both are interned and kept in one normal form, so `==` means
"provably equal". Conditions are sizes that are 0 or 1.
"""

from tensmith.graph.sizes.offsets import coefficient as coefficient
from tensmith.graph.sizes.offsets import complexity as complexity
from tensmith.graph.sizes.offsets import flatten as flatten
from tensmith.graph.sizes.offsets import recombine as recombine
from tensmith.graph.sizes.offsets import unflatten as unflatten
from tensmith.graph.sizes.operations import all_of as all_of
from tensmith.graph.sizes.operations import any_of as any_of
from tensmith.graph.sizes.operations import at_least as at_least
from tensmith.graph.sizes.operations import clamp as clamp
from tensmith.graph.sizes.operations import equal as equal
from tensmith.graph.sizes.operations import evaluate as evaluate
from tensmith.graph.sizes.operations import less as less
from tensmith.graph.sizes.operations import maximum as maximum
from tensmith.graph.sizes.operations import minimum as minimum
from tensmith.graph.sizes.operations import rewrite as rewrite
from tensmith.graph.sizes.operations import scaled as scaled
from tensmith.graph.sizes.operations import select as select
from tensmith.graph.sizes.operations import substitute as substitute
from tensmith.graph.sizes.polynomials import LARGEST_DIMENSION as LARGEST_DIMENSION
from tensmith.graph.sizes.polynomials import Atom as Atom
from tensmith.graph.sizes.polynomials import Shape as Shape
from tensmith.graph.sizes.polynomials import Size as Size
from tensmith.graph.sizes.polynomials import Sym as Sym
from tensmith.graph.sizes.polynomials import as_atom as as_atom
from tensmith.graph.sizes.polynomials import bounds as bounds
from tensmith.graph.sizes.polynomials import ceildiv as ceildiv
from tensmith.graph.sizes.polynomials import data_index as data_index
from tensmith.graph.sizes.polynomials import data_sources as data_sources
from tensmith.graph.sizes.polynomials import floordiv as floordiv
from tensmith.graph.sizes.polynomials import index as index
from tensmith.graph.sizes.polynomials import is_invariant as is_invariant
from tensmith.graph.sizes.polynomials import modulo as modulo
from tensmith.graph.sizes.polynomials import never_negative as never_negative
from tensmith.graph.sizes.polynomials import of_atom as of_atom
from tensmith.graph.sizes.polynomials import product as product
from tensmith.graph.sizes.polynomials import round_up as round_up
from tensmith.graph.sizes.polynomials import symbol as symbol
from tensmith.graph.sizes.polynomials import terms as terms
from tensmith.graph.sizes.polynomials import total as total
from tensmith.graph.sizes.polynomials import variables as variables
