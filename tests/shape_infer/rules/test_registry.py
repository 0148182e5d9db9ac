import json
from pathlib import Path

import torch

from tools.rules.operators_page import page
from tools.rules.ops import call


def test_the_operator_page_is_current():
    written = (Path(__file__).parents[3] / "docs/operators.md").read_text()
    assert written == page(), "run `make operators`"


def test_each_rule_is_for_an_operator_that_exists():
    names = [name for name in json.loads(call("operators")) if "." not in name]
    assert [name for name in names if not hasattr(torch.ops.aten, name)] == []


def test_core_aten_is_covered():
    core = {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
        and torch.Tag.core in torch._C._get_operation_overload(schema.name, schema.overload_name)[2]
    }
    # A graph does not hold strides, so these take the values that the tracer recorded.
    about_strides = {"sym_stride", "sym_storage_offset", "sym_is_contiguous"}
    assert len(core) > 150
    assert core - set(json.loads(call("operators"))) <= about_strides
