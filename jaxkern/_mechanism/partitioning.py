"""Splits a call over devices along its independent axes.

Explicit mesh axes are known while tracing, so `shard_map` splits the call. Auto axes are known
only to the compiler, which asks through `custom_partitioning`. Both follow one `Split`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import (
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxkern import _jax_internals
from jaxkern._mechanism import dispatch, fingerprint
from jaxkern._mechanism.declaration import Call, MeshAxes, Shape
from jaxkern._numerics import wide_dtype

# Maps a call and its operands to its results.
Function = Callable[..., list[jax.Array]]


class Split:
    """The mesh axes that split each axis of a call, chosen to leave the operands where they are."""

    def __init__(
        self,
        call: Call,
        operands: Sequence[Any],
        specs: Sequence[PartitionSpec],
        mesh: Mesh | AbstractMesh,
    ) -> None:
        self.call, self.mesh = call, mesh
        self.dimensions = call.dimensions(operands)
        self.mesh_axes: dict[str | None, MeshAxes] = {}
        self.used: MeshAxes = ()
        operation = call.operation
        sizes = operation.axis_sizes(call.named(operands))

        # Where operands disagree, the first one wins.
        found: dict[str, MeshAxes] = {}
        for name, spec in call.named(specs).items():
            for axis, mesh_axes in self._claims(name, spec):
                if axis is None or not mesh_axes:
                    continue
                found.setdefault(axis, mesh_axes)
                axis = operation.groups.get(axis, axis)
                if axis in self.mesh_axes or not operation.can_split(axis):
                    continue
                if operation.exchanges(axis):
                    # Under FSDP, a weight is split by the tokens' mesh axes as well.
                    mesh_axes = tuple(x for x in mesh_axes if x not in self.used)
                    if self.count(mesh_axes) == 1 or sizes[axis] == 0:
                        continue
                divisor = self.count(mesh_axes) * operation.granules.get(axis, 1)
                if set(self.used).isdisjoint(mesh_axes) and sizes[axis] % divisor == 0:
                    self.mesh_axes[axis] = mesh_axes
                    self.used += mesh_axes

        # A group axis is split like its members, else more coarsely if it already is, else not.
        for group, members in operation.groups.items():
            full, own = self.mesh_axes.get(members, ()), found.get(group, ())
            choices = (full, own if own == full[: len(own)] else (), ())
            self.mesh_axes[group] = next(x for x in choices if sizes[group] % self.count(x) == 0)

    def _claims(self, name: str, spec: PartitionSpec) -> Iterator[tuple[str | None, MeshAxes]]:
        """Each axis of an operand, with the mesh axes that it would be split by."""
        handed: MeshAxes = ()
        padded = itertools.chain(_mesh_axes(spec), itertools.repeat(()))
        for (axis, _), own in zip(self.dimensions[name], padded, strict=False):
            yield axis, handed + own
            handed = own if axis in self.call.operation.hands_on else ()

    def count(self, mesh_axes: MeshAxes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in mesh_axes)

    def sharding_of(self, axes: Sequence[str | None]) -> NamedSharding:
        return NamedSharding(
            self.mesh, PartitionSpec(*(self.mesh_axes.get(x) or None for x in axes))
        )

    def sharding(self, name: str) -> NamedSharding:
        return self.sharding_of([axis for axis, _ in self.dimensions[name]])

    @property
    def operand_shardings(self) -> tuple[NamedSharding, ...]:
        return tuple(self.sharding(name) for name in self.call.operands)

    @property
    def result_shardings(self) -> list[NamedSharding]:
        return [self.sharding(result.name) for result in self.call.results]

    def move(self, name: str, operand: jax.Array) -> jax.Array:
        """The operand where this split needs it along Explicit axes."""
        return moved_to(operand, self.sharding(name))

    def run_shard(self, function: Function, *operands: jax.Array) -> list[jax.Array]:
        """One device's part of the call, with the all-reduces that its results need."""
        shards = []
        for name, operand in self.call.named(operands).items():
            for dim, _, indices in self._shared_groups(name):
                operand = jnp.take(operand, indices, axis=dim, mode="clip")
            shards.append(operand)
        results = function(self._shard_call(), *_jax_internals.match_varying_axes(shards))
        return [
            self._all_reduce(result.name, value)
            for result, value in zip(self.call.results, results, strict=True)
        ]

    def _shard_call(self) -> Call:
        """The call that each device makes: another if the devices have to exchange something."""
        call, exchange = self.call, self.call.operation.exchange
        if exchange is None or exchange.axis not in self.mesh_axes:
            return call
        operation = call.operation.on_shard(self.mesh_axes[exchange.axis])
        direction = operation.passes[call.operation.passes.index(call.direction)]
        return dataclasses.replace(call, operation=operation, direction=direction)

    def _shared_groups(self, name: str) -> list[tuple[int, int, jax.Array]]:
        """For each group axis split less finely than its members, as in GQA with fewer KV heads
        than devices: its position, the entries that a device holds, and the indices it needs."""
        shared = []
        for dim, (axis, size) in enumerate(self.dimensions[name]):
            if axis is None or axis not in self.call.operation.groups:
                continue
            own = self.mesh_axes[axis]
            sharing = self.mesh_axes.get(self.call.operation.groups[axis], ())[len(own) :]
            held, devices = size // self.count(own), self.count(sharing)
            if held > 1 and devices > 1:
                # Cut the members into pieces that straddle neither a group nor a device.
                pieces = math.lcm(held, devices)
                mine = pieces // devices
                indices = jax.lax.axis_index(sharing) * mine + jnp.arange(mine)
                shared.append((dim, held, indices // (pieces // held)))
        return shared

    def _all_reduce(self, name: str, value: jax.Array) -> jax.Array:
        kept = {x for axis, _ in self.dimensions[name] for x in self.mesh_axes.get(axis, ())}
        if (exchange := self.call.operation.exchange) and name in exchange.complete:
            kept.update(self.mesh_axes.get(exchange.axis, ()))
        summed = tuple(axis for axis in self.used if axis not in kept)
        if not summed:
            return value
        total = value.astype(wide_dtype(value))
        for dim, held, indices in self._shared_groups(name):
            zeros = jnp.zeros((*total.shape[:dim], held, *total.shape[dim + 1 :]), total.dtype)
            total = zeros.at[(slice(None),) * dim + (indices,)].add(total)
        return jax.lax.psum(total, summed).astype(value.dtype)


def _mesh_axes(spec: PartitionSpec) -> list[MeshAxes]:
    return [x if isinstance(x, tuple) else (x,) if x else () for x in spec.partitions]


def has_auto_axes(x: jax.Array) -> bool:
    """Whether the compiler may split it in a way that tracing cannot see."""
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def explicit_axes(array: jax.Array) -> list[MeshAxes]:
    """The Explicit mesh axes that split each axis."""
    return _mesh_axes(jax.typeof(array).sharding.spec)


def moved_to(array: jax.Array, sharding: NamedSharding | None) -> jax.Array:
    """Along Explicit axes. None leaves it where it is."""
    if sharding is None or jax.typeof(array).sharding == sharding:
        return array
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.sharding.reshard(array, sharding)


def split_like(array: jax.Array, other: jax.Array) -> jax.Array:
    """For elementwise operations, which refuse two arrays that Explicit axes split differently."""
    are_both_split = any(explicit_axes(array)) and any(explicit_axes(other))
    return moved_to(array, jax.typeof(other).sharding) if are_both_split else array


def unflatten(array: jax.Array, axis: int, sizes: Shape, split: int = 0) -> jax.Array:
    """Reshapes one axis into several. Its Explicit mesh axes go to the one numbered `split`, as far
    as they divide that, and the array is gathered along the others."""
    axis %= array.ndim
    shape = (*array.shape[:axis], *sizes, *array.shape[axis + 1 :])
    sharding, spec = jax.typeof(array).sharding, explicit_axes(array)
    if not any(spec):
        return array.reshape(shape)
    # Even a mesh axis of one device shows in a type, and would spread to other operands' types.
    kept = spec[axis] if sizes[split] > 1 else ()
    while sizes[split] % math.prod(sharding.mesh.shape[x] for x in kept):
        kept = kept[:-1]
    spec[axis : axis + 1] = [kept if i == split else () for i in range(len(sizes))]
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jnp.reshape(array, shape, out_sharding=sharding.update(spec=PartitionSpec(*spec)))


def flatten(array: jax.Array, axis: int) -> jax.Array:
    """Joins an axis with the next, which no Explicit mesh axis may split."""
    axis %= array.ndim
    shape = (*array.shape[:axis], math.prod(array.shape[axis : axis + 2]), *array.shape[axis + 2 :])
    sharding, spec = jax.typeof(array).sharding, explicit_axes(array)
    if not any(spec):
        return array.reshape(shape)
    del spec[axis + 1]
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jnp.reshape(array, shape, out_sharding=sharding.update(spec=PartitionSpec(*spec)))


def explicit_split(call: Call, avals: Sequence[Any]) -> Split | None:
    """The split that the operands' types ask for, or None if no Explicit axis shards any."""
    specs = [aval.sharding.spec for aval in avals]
    for aval, spec in zip(avals, specs, strict=True):
        if any(spec.partitions):
            return Split(call, avals, specs, aval.sharding.mesh)
    return None


def expand_operands(call: Call, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Broadcasts the axes of size 1 in operands that the primitives take only in full."""
    operation, named = call.operation, call.named(operands)
    sizes = operation.axis_sizes(named)
    split = explicit_split(call, [jax.typeof(operand) for operand in operands])
    for name, operand in named.items():
        axes = operation.all_axes(name, operand.ndim)
        shape = tuple(sizes[axis] for axis in axes)
        if name not in operation.broadcast and operand.shape != shape:
            sharding = None
            if split:
                # Resharding afterwards would put an all-gather into the gradient.
                operand, sharding = split.move(name, operand), split.sharding_of(axes)
            named[name] = jnp.broadcast_to(operand, shape, out_sharding=sharding)
    return list(named.values())


def reshard_operands(call: Call, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Moves the operands to where the call needs them along Explicit axes."""
    split = explicit_split(call, [jax.typeof(operand) for operand in operands])
    if split is None:
        return operands
    return [split.move(name, operand) for name, operand in call.named(operands).items()]


def over_explicit_axes(call: Call, function: Function, *operands: jax.Array) -> list[jax.Array]:
    """Runs the function on each shard along Explicit axes. This is differentiable."""
    split = explicit_split(call, [jax.typeof(operand) for operand in operands])
    if split is None:
        return function(call, *operands)
    axes = set(split.mesh.explicit_axes) - _jax_internals.vmapped_mesh_axes()
    if dispatch.is_empty(operands):
        # No kernel runs, and `shard_map` is unreliable on empty arrays.
        whole = jax.sharding.auto_axes(
            functools.partial(function, call),
            axes=tuple(sorted(axes)),
            out_sharding=split.result_shardings,
        )
        with jax.sharding.use_abstract_mesh(split.mesh.abstract_mesh):
            return whole(*operands)
    run_shard: Function = functools.partial(split.run_shard, function)
    if split.mesh.manual_axes:
        # JAX cannot lower the residuals of one `shard_map` inside another, so this leaves none.
        run_shard = jax.checkpoint(run_shard)
    with jax.sharding.use_abstract_mesh(split.mesh.abstract_mesh):
        return jax.shard_map(
            run_shard,
            in_specs=tuple(sharding.spec for sharding in split.operand_shardings),
            out_specs=[sharding.spec for sharding in split.result_shardings],
            axis_names=axes,
        )(*reshard_operands(call, operands))


def over_auto_axes(call: Call, function: Function, *operands: jax.Array) -> list[jax.Array]:
    """Runs the function on each shard, once the compiler has settled on shardings."""

    def partition(mesh: Mesh, shapes: Sequence[Any], _: Any) -> tuple[Any, ...]:
        mesh = _finest_mesh(mesh, _jax_internals.ordered_devices(shapes[0].sharding))
        specs = [
            _jax_internals.spec_on_mesh(shape.sharding, shape.ndim, mesh) or PartitionSpec()
            for shape in shapes
        ]
        split = Split(call, shapes, specs, mesh)

        def run_shard(*shards: jax.Array) -> list[jax.Array]:
            # The caller's `jax.set_mesh` is still in force here, and knows other axis names.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return split.run_shard(function, *shards)

        return mesh, run_shard, split.result_shardings, split.operand_shardings

    # `custom_partitioning` refuses a function with array constants, unless a `jit` holds them.
    whole = jax.jit(functools.partial(over_explicit_axes, call, function))
    partitioned: Any = custom_partitioning(lambda *xs: whole(*xs))
    partitioned.def_partition(
        partition, decode_shardings=False, sharding_rule=_sharding_rule(call, operands)
    )
    with set_xla_metadata(jaxkern_call=fingerprint.of(call, function.__name__)):
        return partitioned(*operands)


def _sharding_rule(call: Call, operands: Sequence[jax.Array]) -> SdyShardingRule:
    """Tells the compiler which dimensions to shard alike."""
    operation = call.operation
    sizes = operation.axis_sizes(call.named(operands))
    same = {group: axis for group, axis in operation.groups.items() if sizes[group] == sizes[axis]}
    factors: dict[str, Any] = {
        name: tuple(
            same.get(axis, axis) if axis else f"{name}_{dim}"
            for dim, (axis, _) in enumerate(dimensions)
        )
        for name, dimensions in call.dimensions(operands).items()
    }
    whole = {x for x in sizes if not operation.can_split(x) and x not in operation.groups}
    # Shardy wants them in the order in which they first appear.
    in_order = dict.fromkeys(x for own in factors.values() for x in own if x in whole)
    part_sizes: dict[str, Any] = {}
    for giver, taker in operation.hands_on.items():
        beside, alone, parts = _factors_of_taker(giver, taker, sizes)
        part_sizes |= parts
        for name, own in factors.items():
            factor = beside if giver in own else alone
            factors[name] = tuple(factor if x == taker else x for x in own)
    return SdyShardingRule(
        tuple(factors[name] for name in call.operands),
        tuple(factors[result.name] for result in call.results),
        need_replication_factors=tuple(in_order),
        **part_sizes,
    )


def _factors_of_taker(
    giver: str, taker: str, sizes: dict[str, int]
) -> tuple[Any, Any, dict[str, int]]:
    """Its factor beside the giver, where it has only its own mesh axes; its factor elsewhere, where
    it has those of both; and the sizes of their parts."""
    rest, odd = divmod(sizes[taker], sizes[giver])
    if rest <= 1 or odd:
        return f"{taker}_beside_{giver}", taker, {}
    major, minor = f"{taker}_major", f"{taker}_minor"
    parts = {major: rest, minor: sizes[giver]}
    return CompoundFactor(major, minor), CompoundFactor(giver, major), parts


def _finest_mesh(mesh: Mesh, devices: Sequence[Any]) -> Mesh:
    """The mesh with its axes cut into primes, as the compiler may shard over part of an axis."""
    sizes = []
    for size in (len(devices),) if mesh.empty else mesh.axis_sizes:
        for factor in range(2, size + 1):
            while size % factor == 0:
                sizes.append(factor)
                size //= factor
    return Mesh(np.array(devices).reshape(sizes), tuple(f"part{i}" for i in range(len(sizes))))
