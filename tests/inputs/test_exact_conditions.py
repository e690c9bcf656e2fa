"""Conditions compare numbers of any size and precision as Python does."""

import sys
from decimal import Decimal
from fractions import Fraction
from operator import eq, ge, gt, le, lt, ne

import numpy as np
import pytest

import kdstore

OPERATORS = {"==": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
MAGNITUDES = [
    *(10**309, 15 * 10**307, int(1.7e308), int(sys.float_info.max), int(sys.float_info.max) + 1, 10**39),
    *(Decimal("1e309"), Decimal("1e999999999"), Decimal("1e-400"), Decimal("1.00000000000000000001")),
    *(Decimal("9007199254740992.5"), Decimal(1), Decimal("inf")),
    *(Fraction(10**400, 3), Fraction(1, 10**400), Fraction(2**54 + 1, 2), Fraction(1)),
]
COLUMNS = {
    "float64": [0, 1, -1, 2.0**53, 1.7e308, -1.7e308, sys.float_info.max, np.inf, -np.inf],
    "float32": [0, 1, -1, 3e38, -3e38, np.inf, -np.inf],
    "int64": [0, 1, -1, 2**53, 2**53 + 1, -(2**53), 2**63 - 1, -(2**63)],
    "uint64": [0, 1, 2**53 + 1, 2**64 - 1],
    "int8": [0, 1, -128, 127],
    "bool": [False, True],
}


@pytest.mark.parametrize("dtype", COLUMNS)
def test_comparisons_are_exact(dtype):
    values = np.array(COLUMNS[dtype], dtype)
    index = kdstore.build(None, np.zeros((len(values), 1)), columns={"v": values})
    negated = [value.copy_negate() if isinstance(value, Decimal) else -value for value in MAGNITUDES]
    for limit in MAGNITUDES + negated:
        for symbol, compare in OPERATORS.items():
            expected = [row for row, value in enumerate(values.tolist()) if compare(value, limit)]
            assert index.where("v", symbol, limit).ids.tolist() == expected, (symbol, limit)
        assert index.where("v", "in", [limit]).ids.tolist() == index.where("v", "==", limit).ids.tolist()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_decimal_matches_the_float_that_prints_as_it(dtype):
    index = kdstore.build(None, [[0]], columns={"v": np.array([0.1], dtype)})
    assert len(index.where("v", "==", Decimal("0.1"))) == 1


@pytest.mark.parametrize("where", ["population > 1000", ("population", ">", 1000)])
def test_malformed_where_is_quoted_in_full(where):
    index = kdstore.build(None, [[0]], columns={"population": [1]})
    with pytest.raises(TypeError) as caught:
        index.query([0], where=where)
    assert str(caught.value).endswith(f"but where is {where!r}")
