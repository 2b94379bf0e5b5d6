"""Cases of the pointwise operations, for `row_trial.check` to hold against the oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
import pointwise_oracle
import row_trial
from rounding import Exact
from row_trial import check as check
from row_trial import normal

BF16, F16, F32 = FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)
ACTIVATIONS = ("identity", "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "quick_gelu", "relu2")
# In the order of their codes, which exported programs hold.
GATES = (*ACTIVATIONS, "clamped_swiglu")


@dataclasses.dataclass(frozen=True)
class Case(row_trial.Case):
    @property
    def outputs(self):
        return ("query", "key", "value") if self.function == "rope_qkv" else ("out",)

    def both_passes(self, arrays, implementation):
        if hasattr(jk, self.function):
            return super().both_passes(arrays, implementation)
        arguments = {name: x for name, x in arrays.items() if name != "out_grad"}
        function = getattr(jk.inference, self.function)
        return {"out": function(**arguments, **self.options, implementation=implementation)}

    def exact(self):
        return getattr(pointwise_oracle, self.function)(**self.arrays, **self.options)


@dataclasses.dataclass(frozen=True)
class Mapped(Case):
    """`inner` under `vmap`, over a first axis that every array has but the `shared` ones."""

    inner: Case = None
    shared: tuple = ()

    def both_passes(self, arrays, implementation):
        axes = {name: None if name in self.shared else 0 for name in arrays}
        return jax.vmap(lambda x: self.inner.both_passes(x, implementation), [axes])(arrays)

    def exact(self):
        def entry(i):
            own = {name: x[i] for name, x in self.arrays.items() if name not in self.shared}
            return self.inner.given(**own).exact()

        entries = [entry(i) for i in range(len(self.arrays[self.outputs[0] + "_grad"]))]
        return {
            name: Exact(*(np.stack([x[name][i] for x in entries]) for i in (0, 1)), 1.0)
            for name in entries[0]
        }


def mapped(case, count, shared=()):
    """The `shared` arguments get no gradient."""
    rng, inner = np.random.default_rng(1), dataclasses.replace(case, frozen=shared)
    arrays = {
        name: x if name in shared else np.stack([rng.permutation(x) for _ in range(count)])
        for name, x in case.arrays.items()
    }
    return Mapped(case.function, arrays, case.options, inner=inner, shared=shared)


def _draw(**kinds):
    """From a shape and a dtype each. One without a dtype is left out."""
    rng = np.random.default_rng(0)
    return {name: normal(rng, shape, dtype) for name, (shape, dtype) in kinds.items() if dtype}


def bias_activation(shape, dtype, activation="gelu_tanh", bias=F32, frozen=()):
    """`bias` is a dtype or None, here and below."""
    arrays = _draw(x=(shape, dtype), bias=(shape[-1:], bias), out_grad=(shape, dtype))
    return Case("bias_activation", arrays, {"activation": activation}, frozen)


def _reaching_limits(arrays, activation):
    """Unit normals would never be clamped."""
    if activation != "clamped_swiglu":
        return arrays
    return {
        name: x * x.dtype.type(4) if name in ("gate", "up") else x for name, x in arrays.items()
    }


def gated(shape, dtype, activation="silu", up=None):
    arrays = _draw(gate=(shape, dtype), up=(shape, up or dtype), out_grad=(shape, dtype))
    return Case(
        "gated_activation", _reaching_limits(arrays, activation), {"activation": activation}
    )


def packed(shape, dtype, activation="gelu", bias=F32, frozen=(), **options):
    """`shape` is the result's."""
    both = (*shape[:-1], 2 * shape[-1])
    arrays = _draw(gate=(both, dtype), bias=(both[-1:], bias), out_grad=(shape, dtype))
    arrays = _reaching_limits(arrays, activation)
    return Case("gated_activation", arrays, options | {"activation": activation}, frozen)


def rope(shape, dtype, positions=None, frequencies=None, **options):
    """`frequencies` is a dtype."""
    rng, arrays = np.random.default_rng(0), _draw(x=(shape, dtype), out_grad=(shape, dtype))
    arrays["positions"] = rng.integers(0, 200_000, shape[:-2]) if positions is None else positions
    if frequencies:
        pairs = options.get("rotary_dim", shape[-1] - options.get("rotary_start", 0)) // 2
        arrays["frequencies"] = (10 ** -rng.uniform(0, 4, pairs)).astype(frequencies)
    return Case("rope", arrays, options)


def rope_qkv(tokens, sizes, dtype, positions=None, frequencies=None, **options):
    """`sizes` are `(H, K, D)`."""
    H, K, D = sizes
    options |= {"heads": H, "key_heads": K}
    arrays = _draw(
        qkv=((*tokens, (H + 2 * K) * D), dtype),
        query_grad=((*tokens, H, D), dtype),
        key_grad=((*tokens, K, D), dtype),
        value_grad=((*tokens, K, D), dtype),
    )
    given = rope((*tokens, 0, D), dtype, positions, frequencies, **options).arrays
    angles = {name: given[name] for name in ("positions", "frequencies") if name in given}
    return Case("rope_qkv", arrays | angles, options)


def residual_add_bias(shape, dtype, layout, residual=None, bias=F32, without=(), **options):
    unused = ("attention", "attention_bias") if layout == "post_norm" else ()
    kinds = dict.fromkeys(("hidden", "attention", "out_grad"), (shape, dtype))
    kinds |= dict.fromkeys(("attention_bias", "bias"), (shape[-1:], bias))
    kinds = {name: kind for name, kind in kinds.items() if name not in (*unused, *without)}
    arrays = _draw(**kinds, residual=(shape, residual or dtype))
    return Case("residual_add_bias", arrays, options | {"layout": layout})


def moe_residual_mix(shape, dtype, per_token=(False, False), weights=F32, mlp=None):
    first, second = ((*shape[:-1], 1) if x else shape[-1:] for x in per_token)
    arrays = _draw(
        residual=(shape, dtype),
        mlp_output=(shape, mlp or dtype),
        residual_weight=(first, weights),
        mlp_weight=(second, weights),
        out_grad=(shape, dtype),
    )
    return Case("moe_residual_mix", arrays, {})
