from tensmith.backends.loop_nests import hoistable
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32, INT64


def test_nothing_is_hoisted_from_an_index_that_a_condition_guards():
    i = sizes.index("i", 5)
    place = expr.reduce("add", (20,), lambda r: expr.load("places", INT64, r))
    lookup = expr.load("table", FLOAT32, sizes.data_index(place, 9) + i)

    def is_reduction(e):
        return e.op == "reduce"

    assert list(hoistable([lookup + lookup], is_reduction)) == [place]
    assert not list(hoistable([expr.when(sizes.less(i, 3), lookup, 0)], is_reduction))
