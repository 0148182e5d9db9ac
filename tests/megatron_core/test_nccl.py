"""The same checks on NCCL, with no shims. The GPU kit runs them if megatron-core is installed."""

import pytest
import torch

from tests.megatron_core.test_gpt import CASES, check
from tests.megatron_core.test_transfers import check_wrong_forecasts

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="no GPU")]


def test_wrong_forecasts_are_corrected():
    check_wrong_forecasts(3, "nccl", ["1F1B", "interleaved", "interleaved with overlap"])


@pytest.mark.parametrize("name", ["4 stages, overlap, experts", "2 stages by 2 tensor"])
def test_cold_warm_stale_and_primed_runs_equal_stock(name):
    check(*CASES[name], backend="nccl")
