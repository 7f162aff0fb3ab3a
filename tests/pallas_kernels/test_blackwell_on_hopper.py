"""Executes, on a Hopper GPU, those parts of Blackwell's kernels that need no instruction of Blackwell's.

The reference of the check at first use stands in for the main loop, and runs the epilogues in regrouped warps.
"""

import dataclasses
import functools

import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from pallas_kernels import test_blackwell as quantiser
from pallas_kernels import test_blackwell_fusions as fusions

from nybble.pallas_kernels import devices, sharing
from nybble.pallas_kernels.gemm import kernel
from nybble.pallas_kernels.gemm.blackwell import check
from nybble.pallas_kernels.mosaic import private_jax
from nybble.pallas_kernels.quantize.deferred import Chained, Normalized

pytestmark = pytest.mark.gpu
CASES = {
    "quantiser": functools.partial(quantiser.test_the_quantiser_writes_the_references_bytes, "mxfp8"),
    "normalized": functools.partial(fusions.test_the_quantiser_computes_as_it_loads, Normalized),
    "chained": functools.partial(fusions.test_the_quantiser_computes_as_it_loads, Chained),
    "update": fusions.test_the_update_gives_the_rules_results_and_the_quantisers_bytes,
    "dgrad": functools.partial(fusions.test_the_dgrad_through_an_activation_writes_the_quantisers_bytes, 320),
    "activation": functools.partial(fusions.test_the_activation_of_a_product_with_a_bias, "mxfp8", 128),
    "residual": fusions.test_the_residual_stream_and_its_squares,
    "rope": fusions.test_rope,
    "softmax": fusions.test_the_heads_softmax,
    "sparse": functools.partial(fusions.test_block_sparse_matmuls_in_pairs, "mxfp8"),
    "mlp": fusions.test_a_whole_mlp,
}


@pytest.mark.parametrize("case", CASES)
def test_with_the_main_loop_replaced(monkeypatch, case):
    def regrouping(body, launch=plgpu.kernel, **options):
        def regrouped(*refs, **scratch):
            body(*refs, **scratch)
            private_jax.regroup_consumer_warps()

        return launch(regrouped if options["kernel_name"].endswith("_check") else body, **options)

    sharing.forget()
    monkeypatch.setattr(devices, "current", lambda: devices.Device("Hopper as a B200", (10, 0), 2, is_imaginary=True))
    monkeypatch.setattr(kernel, "_CHECK", dataclasses.replace(kernel._CHECK, kernel=check.multiply))
    monkeypatch.setattr(plgpu, "kernel", regrouping)
    CASES[case]()
