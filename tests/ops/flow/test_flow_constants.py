"""Constants that are defined in both Python and C++."""

import re

import pytest

from tar_ext import checks
from tar_ext.native.build_config import SOURCE_ROOT
from tar_ext.ops.flow import cuda, reference


@pytest.mark.parametrize(
    ("header", "name", "python_value"),
    [
        ("common/tensors.h", "kMaxSize", checks.MAX_SIZE),
        ("flow/phases.cuh", "kMaxEdgeWeight", checks.MAX_EDGE_WEIGHT),
        ("flow/arithmetic.h", "kMinDensity", reference.MIN_DENSITY),
        ("flow/arithmetic.h", "kMaxCenteredLoss", reference.MAX_CENTERED_LOSS),
        ("flow/tiered_csr.cuh", "kNumTiers", len(cuda.TIER_DEGREES) + 1),
    ],
)
def test_cpp_constant_equals_python_constant(header, name, python_value):
    (literal,) = re.findall(rf"constexpr \w+ {name} = (.+?);", (SOURCE_ROOT / header).read_text())
    assert float(literal.replace("'", "")) == python_value


def test_cpp_variants_have_python_order():
    source = (SOURCE_ROOT / "flow/flow_cuda.cu").read_text()
    (enumerators,) = re.findall(r"enum Variant : int64_t \{ (.+?) \}", source)
    assert enumerators.split(", ") == [f"k{variant.title()}" for variant in cuda.VARIANTS]
