"""Every private JAX name that the project uses. A test fails when one moves."""


def interpreter_found_races() -> bool:
    """Whether the last kernel that the Mosaic GPU interpreter ran with `detect_races` had a data race."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    return bool(gpu_callbacks.get_races().races_found)


def ignore_races_on_registers(monkeypatch):
    """The interpreter numbers each cluster's registers afresh, and so sees `run_state` race with an earlier cluster."""
    from jax._src.pallas.mosaic_gpu.interpret import race_detection_state, shared_memory
    from jax.experimental.pallas import mosaic_gpu as plgpu

    registers = shared_memory.get_memory_space_idx(plgpu.MemorySpace.REGS)
    for name in ("check_read", "check_write"):
        check = getattr(race_detection_state.GPURaceDetectionState, name)

        def filtered(self, thread, clock, key, *arguments, check=check, **options):
            if key.memory_space_id != registers:
                check(self, thread, clock, key, *arguments, **options)

        monkeypatch.setattr(race_detection_state.GPURaceDetectionState, name, filtered)


def interpreter_parts():
    """The Mosaic GPU interpreter's modules that `tensor_cores.py` extends, and the primitives that they interpret."""
    from jax._src.pallas.mosaic_gpu import primitives
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret, shared_memory

    return gpu_callbacks, jaxpr_interpret.JaxprInterpreter, shared_memory, primitives


def pass_numpy_to_callbacks(monkeypatch):
    """The interpreter makes a callback for each access to memory, and JAX would put its arguments on a device first."""
    import jax
    import numpy as np
    from jax._src import callback as callbacks
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory

    def call(*arguments, callback, **_):
        return jax.tree.map(np.asarray, callback(*map(np.array, arguments)))

    to_int = shared_memory._to_int
    monkeypatch.setattr(shared_memory, "_to_int", lambda x: x.item() if isinstance(x, np.ndarray) else to_int(x))
    monkeypatch.setattr(callbacks, "io_callback_impl", call)


def check_unions_by_part(monkeypatch, part_of):
    """The race detector takes any two views of one buffer to overlap. Now only the same part of both does.

    `part_of(is_shared_memory, shape, slices)` numbers the part of a view that an access falls in.
    """
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, race_detection_state, shared_memory
    from jax.experimental.pallas import mosaic_gpu as plgpu

    state, shared = race_detection_state.GPURaceDetectionState, shared_memory.get_memory_space_idx(plgpu.SMEM)
    check_union = state._check_ref_union
    monkeypatch.setattr(state, "_check_ref_union", lambda *_: None)
    for name in ("check_read", "check_write"):
        check, writes = getattr(state, name), name == "check_write"

        def by_part(self, thread, clock, key, access, source_info=None, check=check, writes=writes):
            check(self, thread, clock, key, access, source_info)
            if key in self.ref_union_members:
                shape = gpu_callbacks._get_shared_memory().buffer_shape_and_dtype(key).shape
                part, (union, view) = (
                    part_of(key.memory_space_id == shared, shape, access.range),
                    self.ref_union_members[key],
                )
                self.tag_ref_union_member((key, part), (union, part), view)
                check_union(self, thread, clock, (key, part), writes, source_info)

        monkeypatch.setattr(state, name, by_part)


def detect_races_on_strided_slices(monkeypatch):
    from jax._src.pallas.mosaic.interpret import race_detection_state

    def overlap(first, second, plain=race_detection_state._slices_overlap):
        if all(getattr(each, "step", None) in (None, 1) for each in (first, second)):
            return plain(first, second)
        first, second = (range(x.start, x.stop, x.step or 1) if isinstance(x, slice) else [x] for x in (first, second))
        return any(index in second for index in first)

    monkeypatch.setattr(race_detection_state, "_slices_overlap", overlap)
