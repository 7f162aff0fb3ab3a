"""The public operations on a GPU against the reference on a CPU, in cases that are drawn at random from a seed.

A case draws an operation, its shapes, dtypes, recipe and masks, whether it is differentiated, and for each argument
whether it is traced or a constant of the program. XLA folds constants into programs that no traced call produces.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nybble
from nybble import BlockSparse, Quantizer, Recipe
from nybble.framework.attention_modes import MODES
from nybble.framework.recipes import RECIPES
from nybble.pallas_kernels import attention
from nybble.pallas_kernels.attention.call import Call, Options
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.linear import backends, sparse
from nybble.pallas_kernels.linear.grouped import passes as grouped

CASES = 300
H100 = Device("H100", (9, 0))
DTYPES = [jnp.bfloat16] * 3 + [jnp.float16, jnp.float32]


def _uniform(name, quantizer, **options):
    return Recipe(name, *[(quantizer, quantizer)] * 3, **options)


_CUSTOM = [
    _uniform("mxfp4", Quantizer("mxfp4")),
    _uniform("noisy_e5m2", Quantizer("mxfp8_e5m2", stochastic=True)),
    _uniform("floor_in_a_basis", Quantizer("mxfp8_floor"), basis=16),
    _uniform("rotated", Quantizer("nvfp4", rotation=32)),
]
_EVALUATION = [recipe.for_evaluation() for recipe in (RECIPES["quartet2"], _CUSTOM[-1])]
_FAVOURED = [RECIPES[name] for name in ("bf16", "mxfp8", "mxfp8", "nvfp4", "quartet", "quartet2", "quartet2")]
DRAWN_RECIPES = [*RECIPES.values(), *_FAVOURED, *_CUSTOM, *_EVALUATION]


@dataclasses.dataclass
class Case:
    function: Callable
    """Takes a backend and the arguments by name."""
    arguments: dict[str, np.ndarray]
    settings: dict
    """Describes the case in a failure's message."""
    backend: str
    reference: str
    tolerance: float
    floor: float = 1e-30
    """An error per element that always passes, for results that are sums which cancel."""
    traced: tuple[str, ...] = ()
    has_gradients: bool = False

    @property
    def traced_arguments(self):
        return {name: x for name, x in self.arguments.items() if name in self.traced}

    def run(self, backend, traced):
        """Returns the results, given the traced arguments. The others are constants."""
        given = self.arguments | traced
        floats = {name: x for name, x in given.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        if not self.has_gradients:
            return {"output": self.function(backend, **given)}
        output, pull_back = jax.vjp(lambda floats: self.function(backend, **given | floats), floats)
        random = np.random.default_rng(0)
        cotangent = jax.tree.map(lambda x: random.standard_normal(x.shape).astype(x.dtype), output)
        if "cotangent" in self.traced:
            cotangent = jax.lax.optimization_barrier(cotangent)
        return {"output": output, "gradients": pull_back(cotangent)[0]}

    def __str__(self):
        types = {name: f"{x.dtype}{list(x.shape)}" for name, x in self.arguments.items()}
        return f"{self.function.__name__} on {self.backend}, {self.settings}, {types}, traced: {self.traced}"


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def one_of(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return bool(self.random.random() < probability)

    def size(self, most):
        """Tiny, a whole number of tiles, just beside one, or anything."""
        tiles = 128 * int(self.random.integers(1, most // 128 + 1))
        tiny, anything = int(self.random.integers(1, 20)), int(self.random.integers(20, most))
        return self.one_of(tiny, tiles, tiles, tiles + self.one_of(-1, 1, -8, 16), anything, anything)

    def array(self, shape, dtype):
        """Rows and columns differ in scale, so that a scale in another's place shows."""
        exponents = self.random.uniform(-3, 0, (*shape[:-1], 1)) + self.random.uniform(-3, 0, shape[-1])
        return (self.random.standard_normal(shape) * np.exp2(exponents)).astype(dtype)

    def parts(self, total, count):
        """Sizes that add up to `total`, often with empty ones or whole tiles among them."""
        cuts = self.random.integers(0, total + 1, count - 1)
        return np.diff([0, *np.sort(cuts - cuts % self.one_of(1, 1, 128)), total]).astype(np.int32)

    def product(self, function, arguments, choose_backend, **settings):
        recipe, backend = self.one_of(*DRAWN_RECIPES), self.one_of("auto", "auto", "auto", "hopper_exact")
        chosen = choose_backend(recipe, device=H100, requested=backend).name
        # Without a key, noise is seeded by rotated values, whose last bits differ between devices.
        if recipe.basis or recipe.requantize or self.chance(0.5):
            arguments["seed"] = self.random.integers(2**32, size=2, dtype=np.uint32)

        @functools.wraps(function)
        def multiply(backend, seed=None, **arrays):
            key = None if seed is None else jax.random.wrap_key_data(seed)
            return function(**arrays, recipe=recipe, key=key, backend=backend)

        # A rotated value that rounds the other way can move an FP4 code by a whole step.
        tolerance = 2e-2 if any(each.rotation for each in recipe.quantizers) else 4e-3
        reference = "reference_folded" if chosen == "hopper" else "reference"
        return Case(multiply, arguments, {"recipe": recipe.name, **settings}, backend, reference, tolerance)

    def matmul(self):
        leading, k, n = (*self.one_of((), (), (2,), (3, 1)), self.size(700)), self.size(1300), self.size(1100)
        dtype = self.one_of(*DTYPES)
        w = self.array((k, n), self.one_of(dtype, dtype, dtype, jnp.float32))
        return self.product(nybble.matmul, {"x": self.array((*leading, k), dtype), "w": w}, backends.choose_backend)

    def grouped_matmul(self):
        m, k, n, dtype = self.size(1300), self.size(700), self.size(600), self.one_of(*DTYPES)
        sizes = self.parts(self.one_of(m, m, int(self.random.integers(m + 1))), self.one_of(1, 2, 3, 5, 8))
        arguments = {"x": self.array((m, k), dtype), "w": self.array((len(sizes), k, n), dtype), "group_sizes": sizes}

        def grouped_matmul(group_sizes, **rest):
            # Constants also arrive as tracers, which only XLA can see through.
            return nybble.grouped_matmul(group_sizes=jnp.add(group_sizes, 0) if is_computed else group_sizes, **rest)

        is_computed, choose = self.chance(0.5), functools.partial(grouped.choose_backend, dtype=dtype)
        return self.product(grouped_matmul, arguments, choose, sizes=sizes.tolist(), is_computed=is_computed)

    def block_sparse_matmul(self):
        m, k, n, dtype = self.size(900), self.size(1100), self.size(800), self.one_of(*DTYPES)
        block = self.one_of(32, 64, 128)
        mask = self.random.random((-(-k // block), -(-n // block))) < self.one_of(0, 0.1, 0.3, 0.5, 0.5, 0.8, 1)
        capacity = max(int(mask.sum()), 1) + self.one_of(0, 0, 3)

        def block_sparse_matmul(x, w, mask, **rest):
            return nybble.block_sparse_matmul(
                x, BlockSparse.from_dense(w, mask, capacity=capacity, block=block), **rest
            )

        arguments = {"x": self.array((m, k), dtype), "w": self.array((k, n), dtype), "mask": mask}
        choose = functools.partial(sparse.choose_backend, block=block, dtype=dtype)
        return self.product(
            block_sparse_matmul, arguments, choose, block=block, kept=int(mask.sum()), capacity=capacity
        )

    def attention(self):
        batch, length, dtype = self.one_of(1, 2, 3), self.size(800), self.one_of(*DTYPES[:4])
        kv_heads, group = self.one_of(1, 2, 3), self.one_of(1, 2, 4)
        size, value_size = self.one_of((64, 64), (128, 128), (40, 40), (96, 96), (256, 256), (192, 128), (72, 24))
        shapes = {"q": (kv_heads * group, size), "k": (kv_heads, size), "v": (kv_heads, value_size)}
        arguments = {name: self.random.standard_normal((batch, length, *x)).astype(dtype) for name, x in shapes.items()}
        if self.chance(0.6):
            arguments["segment_ids"] = np.stack([self.documents(length) for _ in range(batch)])
        backend = self.one_of("auto", "auto", "auto", "hopper", "cudnn")
        settings = {"causal": self.chance(0.7), "window": self.one_of(None, None, self.size(400))}
        settings["scale"] = self.one_of(None, None, 0.05)
        if backend != "cudnn":
            settings |= {"precision": self.one_of("bf16", *MODES), "soft_cap": self.one_of(None, None, 3.0)}
            settings |= {"return_lse": self.chance(0.3), "deterministic": self.chance(0.3)}
            if self.chance(0.3):
                arguments["sinks"] = self.random.standard_normal(kv_heads * group, np.float32)
            if self.chance(0.3):
                masks, blocks = self.one_of(1, kv_heads, kv_heads * group), -(-length // 128)
                arguments["block_mask"] = self.random.random((self.one_of(1, batch), masks, blocks, blocks)) < 0.7
        if (
            attention.choose_backend(Call(Options(**settings), dtype, size, value_size), H100, backend).name
            == "reference"
        ):
            raise ValueError("No kernel runs this.")

        def attend(backend, **arrays):
            results = nybble.attention(**arrays, **settings, backend=backend)
            return jax.tree.map(lambda x: jnp.where(x == -jnp.inf, 0, x), results)

        return Case(attend, arguments, settings, backend, "reference", 1e-2, floor=2e-3)

    def documents(self, length):
        """Segment ids, sorted or not, with or without padding."""
        sizes = self.parts(length, self.one_of(1, 2, 4, 9))
        ids = self.one_of(np.arange(len(sizes)), self.random.integers(-1, 3, len(sizes)))
        ids[-1] = self.one_of(ids[-1], ids[-1], -1)
        return np.repeat(ids, sizes).astype(np.int32)

    def case(self, operation):
        while True:
            try:
                case = getattr(self, operation)()
            except ValueError:  # The backend refuses this combination, so another is drawn.
                continue
            # XLA takes seconds to fold a large constant, so those are rarer.
            sizes = {name: x.size for name, x in case.arguments.items()} | {"cotangent": np.inf}
            traced = tuple(name for name, size in sizes.items() if self.chance(0.5 if size < 100_000 else 0.85))
            return dataclasses.replace(case, traced=traced, has_gradients=self.chance(0.75))


OPERATIONS = "matmul", "grouped_matmul", "block_sparse_matmul", "attention"


def draw(seed):
    return Draw(seed).case(OPERATIONS[seed % len(OPERATIONS)])


def faults(case, actual, expected):
    """Describes each result that is too far from the reference, or is a multiple of it that rounding cannot explain."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = np.float64(ours).ravel(), np.float64(theirs).ravel()
        norm, error, along = np.linalg.norm(theirs), np.linalg.norm(ours - theirs), abs((ours - theirs) @ theirs)
        floor = case.floor * max(ours.size, 50) ** 0.5
        is_scaled = ours.size > 1000 and along > 2e-3 * norm**2 + floor**2
        if is_scaled or not error <= max(case.tolerance * norm, floor):
            yield f"{jax.tree_util.keystr(path)} is off by {error:.2e}, of {norm:.2e}, and {along / norm:.2e} along it"


def expected_results(case):
    with jax.default_device(jax.devices("cpu")[0]):
        run = jax.jit(
            functools.partial(case.run, case.reference), compiler_options={"xla_backend_optimization_level": 1}
        )
        return jax.device_get(run(case.arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(CASES))
def test_the_gpu_gives_the_references_results(seed):
    case = draw(seed)
    actual = jax.jit(functools.partial(case.run, case.backend))(case.traced_arguments)
    found = list(faults(case, jax.device_get(actual), expected_results(case)))
    assert not found, f"{case}: {found}"


def test_a_wrong_factor_or_one_wrong_row_is_a_fault():
    case, right = draw(0), {"output": Draw(0).array((500, 100), np.float32)}
    case.tolerance = 2e-2  # The widest.
    assert not list(faults(case, right, right))
    for factor in (1.005, np.float32(np.arange(500) != 7)[:, None], np.nan):
        assert list(faults(case, {"output": right["output"] * factor}, right))


# Case 113 has one group of a constant size. CI compiles the slow cases on the newest JAX, and the others on the oldest.
@pytest.mark.compile
@pytest.mark.parametrize(
    "seed", [7, 8, pytest.param(6, marks=pytest.mark.slow), pytest.param(113, marks=pytest.mark.exhaustive)]
)
def test_a_sample_compiles(gpus, seed):
    case = draw(seed)
    with jax.default_device(gpus[0]):
        traced = jax.jit(functools.partial(case.run, case.backend)).trace(case.traced_arguments)
        lowered = traced.lower(lowering_platforms=("cuda",))
    assert "nybble_" in lowered.compile(device_assignment=(gpus[0],)).as_text()


@pytest.mark.compile
@pytest.mark.parametrize("wrap", ["constant", pytest.param("scanned", marks=pytest.mark.exhaustive)])
def test_groups_of_constant_sizes_compile(gpus, wrap):
    def product(x, w, sizes):
        return nybble.grouped_matmul(x, w, sizes, "bf16")

    def run(x, w):
        if wrap == "constant":
            return product(x, w, sizes[0])
        return jax.lax.map(functools.partial(product, x, w), sizes)

    sizes, sharding = (
        np.int32([[100, 0, 156], [3, 4, 5]]),
        jax.NamedSharding(jax.make_mesh((1,), ("x",), devices=gpus[:1]), jax.P()),
    )
    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding) for shape in ((256, 128), (3, 128, 128))]
    with jax.default_device(gpus[0]):
        lowered = jax.jit(jax.value_and_grad(lambda *given: run(*given).sum(), (0, 1))).lower(*shapes)
    assert "nybble_grouped_rows" in lowered.compile().as_text()
