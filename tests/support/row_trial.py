"""Runs norms, softmaxes and losses forward and backward, and holds them against the oracle.

Compiling takes most of the time, so a list of cases shares one program.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
import row_oracle
from rounding import EXACT_ROUNDING, assert_accurate

FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
NORMS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")
WEIGHTS = ("scale", "bias", "input_bias")


@dataclasses.dataclass(frozen=True)
class Case:
    function: str
    arrays: dict
    """The traced arguments, the main one first, and the cotangents."""
    options: dict
    frozen: tuple = ()
    """Floating arguments that get no gradient."""

    def __str__(self):
        arrays = ", ".join(f"{name}={x.dtype}{list(x.shape)}" for name, x in self.arrays.items())
        return f"{self.function}({arrays}, {self.options})"

    def given(self, **arrays):
        return dataclasses.replace(self, arrays=self.arrays | arrays)

    @property
    def outputs(self):
        if self.options.get("return_stats"):
            return "out", "mean", "variance"
        return ("out", "total") if "residual" in self.arrays else ("out",)

    def both_passes(self, arrays, implementation):
        """The results and the gradients, by name."""
        arguments = {name: x for name, x in arrays.items() if not name.endswith("_grad")}
        floating = {
            name: x
            for name, x in arguments.items()
            if jnp.issubdtype(x.dtype, jnp.floating) and name not in self.frozen
        }

        def call(floating):
            function, options = getattr(jk, self.function), self.options
            results = function(**arguments | floating, **options, implementation=implementation)
            return dict(zip(self.outputs, jax.tree.leaves(results), strict=True))

        results, vjp = jax.vjp(call, floating)
        (grads,) = vjp({name: arrays[f"{name}_grad"] for name in results})
        return results | {f"{name}_grad": grad for name, grad in grads.items()}

    def exact(self):
        return getattr(row_oracle, self.function)(**self.arrays, **self.options)


def wide(*dtypes):
    return np.float64 if any(x == np.float64 for x in dtypes) else np.float32


def normal(rng, shape, dtype, deviation=1.0, mean=0.0):
    return np.asarray(mean + deviation * rng.standard_normal(shape)).astype(dtype)


def norm(function, shape, dtype, weights=None, residual=None, without=(), mean=0.5, **options):
    """`weights` and `residual` are dtypes, and `without` names the weights to leave out."""
    rng, begin = np.random.default_rng(0), options.get("begin_axis", -1)
    weights, adds = weights or wide(dtype), function.startswith("add_")
    arrays = {"x": normal(rng, shape, dtype, mean=mean), "out_grad": normal(rng, shape, dtype)}
    count = 1 if "rms" in function else 3 if adds else 2
    for name in WEIGHTS[:count]:
        if name not in without:
            arrays[name] = normal(rng, shape[begin:], weights, 0.5, name == "scale")
    if adds:
        arrays |= {x: normal(rng, shape, residual or dtype) for x in ("residual", "total_grad")}
        # On this grid float32 adds exactly, so the order of the sum cannot change `total`.
        for name in arrays.keys() & {"x", "residual", "input_bias"}:
            x = arrays[name]
            arrays[name] = (np.round(x.astype(float) * 2**16) / 2**16).astype(x.dtype)
    if options.get("return_stats"):
        stats = wide(*(x.dtype for x in arrays.values()))
        arrays |= {x: normal(rng, shape[:begin], stats) for x in ("mean_grad", "variance_grad")}
    return Case(function, arrays, options)


def broadcast_norm(function, shape, dtype, weights=None, scale=None, bias=None, **options):
    """`scale` and `bias` are shapes, for those weights that are not as `norm` makes them."""
    case, rng = norm(function, shape, dtype, weights, **options), np.random.default_rng(1)
    for name, own in (("scale", scale), ("bias", bias)):
        if own and name in case.arrays:
            weight = normal(rng, own, case.arrays[name].dtype, 0.5, name == "scale")
            case = case.given(**{name: weight})
    return case


def softmax(function, shape, dtype, mask=None, out=None, deviation=2.0, **options):
    """`mask` is the shape of `where`, and `out` the result's dtype."""
    rng = np.random.default_rng(0)
    arrays = {
        "x": normal(rng, shape, dtype, deviation),
        "out_grad": normal(rng, shape, out or dtype),
    }
    if mask is not None:
        arrays["where"] = np.asarray(rng.random(mask) < 0.7)
    return Case(function, arrays, options | ({"dtype": out} if out else {}))


def attention_softmax(shape, dtype, bias=None, mask=None, alibi=False, frozen=(), **options):
    """`bias` and `mask` are shapes."""
    rng = np.random.default_rng(0)
    arrays = {"scores": normal(rng, shape, dtype, 2), "out_grad": normal(rng, shape, dtype)}
    if bias is not None:
        arrays["bias"] = normal(rng, bias, np.float32)
    if mask is not None:
        arrays["mask"] = np.asarray(rng.random(mask) < 0.7)
    if alibi:
        arrays["alibi_slopes"] = (rng.uniform(1, 8, shape[-3]) / max(shape[-1], 1)).astype("f4")
    return Case("attention_softmax", arrays, options, frozen)


def _labels(rng, shape, classes):
    """The first class, the last, an ignored one, and so on among random ones."""
    labels = rng.integers(0, classes, shape, np.int32).reshape(-1)
    labels[0::7], labels[2::7], labels[4::7] = classes - 1, -100, 0
    return labels.reshape(shape)


def cross_entropy(shape, dtype, **options):
    rng = np.random.default_rng(0)
    arrays = {
        "logits": normal(rng, shape, dtype, 2),
        "labels": _labels(rng, shape[:-1], shape[-1]),
        "out_grad": normal(rng, shape[:-1], wide(dtype)),
    }
    return Case("cross_entropy", arrays, options)


def linear_cross_entropy(shape, classes, dtype, weight=None, extras=False, **options):
    """`weight` is a dtype, and `extras` adds a bias and token weights."""
    rng, tokens, features = np.random.default_rng(0), shape[:-1], shape[-1]
    reduced = tokens if options.get("reduction") == "none" else ()
    arrays = {
        "x": normal(rng, shape, dtype),
        "weight": normal(rng, (classes, features), weight or dtype, max(features, 1) ** -0.5),
        "labels": _labels(rng, tokens, classes),
        "out_grad": normal(rng, reduced, wide(dtype, weight), 0.1, 1.5),
    }
    if extras:
        arrays["bias"] = normal(rng, classes, np.float32)
        arrays["token_weights"] = np.asarray(rng.uniform(0.5, 2, tokens), np.float32)
    return Case("linear_cross_entropy", arrays, options | {"precision": "highest"})


def with_padded_rows(case, marker):
    """A loss's case with every kind of bad row among its first eight, where `marker` is 0."""
    arrays = {name: x.copy() for name, x in case.arrays.items()}
    main = next(iter(arrays.values()))
    classes = len(arrays["weight"]) if "weight" in arrays else main.shape[-1]
    arrays["labels"][:8] = -1, classes, 2**31 - 1, 0, 0, 0, 0, -7
    main[3, -1], main[4, 0], main[5], main[6], main[7] = np.nan, np.inf, -np.inf, np.nan, np.inf
    arrays[marker][:8] = 0
    return case.given(**arrays)


def with_padded_classes(case, classes):
    """A loss's case with more classes, whose logits or biases are `-inf`."""
    fillers = {"logits": (-1, -np.inf), "weight": (0, 1), "bias": (0, -np.inf)}
    padded = {}
    for name in fillers.keys() & case.arrays.keys():
        x, (axis, filler) = case.arrays[name], fillers[name]
        shape = list(x.shape)
        shape[axis] = classes - shape[axis]
        padded[name] = np.concatenate([x, np.full(shape, filler, x.dtype)], axis)
    return case.given(**padded)


def without_padded_classes(results, classes):
    """The results for the first classes. The gradients of the others must be 0."""
    results = dict(results)
    for name, axis in (("logits_grad", -1), ("weight_grad", 0), ("bias_grad", 0)):
        if name in results:
            results[name], rest = np.split(results[name], [classes], axis)
            assert (rest == 0).all(), name
    return results


def run(cases, implementation, **compiler_options):
    def program(arrays):
        return [case.both_passes(x, implementation) for case, x in zip(cases, arrays, strict=True)]

    with jax.enable_x64():
        compiled = jax.jit(program, compiler_options=compiler_options)
        return jax.device_get(compiled([case.arrays for case in cases]))


def run_on_cpu(cases, implementation=None):
    """The reference, with every rounding that its source asks for."""
    with jax.default_device(jax.devices("cpu")[0]):
        return run(cases, implementation, **EXACT_ROUNDING)


def _rounded_to(case, name, result):
    """The coarsest dtype that stands between the inputs and a result."""
    dtypes = [result.dtype]
    if case.function in ("softmax", "attention_softmax"):
        dtypes.append(case.arrays["out_grad"].dtype)
    if case.function == "linear_cross_entropy":
        dtypes.append(jnp.promote_types(case.arrays["x"].dtype, case.arrays["weight"].dtype))
    # A float64 gradient of a float32 computation has no more digits than that.
    if case.function not in NORMS:
        main, cotangent = next(iter(case.arrays.values())), case.arrays[f"{case.outputs[0]}_grad"]
        dtypes.append(wide(main.dtype, cotangent.dtype))
    return max(dtypes, key=lambda dtype: float(jnp.finfo(dtype).eps))


def assert_results(case, actual, reference, exact):
    for name, result in actual.items():
        argument = name.removesuffix("_grad")
        like = case.arrays[argument if argument != name else f"{name}_grad"]
        assert (result.shape, result.dtype) == (like.shape, like.dtype), f"{name} of {case}"
        dtype = _rounded_to(case, name, result)
        assert_accurate(f"{name} of {case}", result, reference[name], exact[name], dtype)


def check(cases, implementation):
    """Checks values and gradients, and returns them."""
    actual = reference = run_on_cpu(cases)
    if implementation is not None:
        actual = run(cases, implementation)
    for case, results, expected in zip(cases, actual, reference, strict=True):
        assert_results(case, results, expected, case.exact())
    return actual
