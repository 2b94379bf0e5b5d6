"""Runs a training step in each mode, and prints its loss and whether the persistent cache had it.

Arguments: the cache's folder, and the platform of the step on one device.
"""

import functools
import json
import sys

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from meshes import AUTO, EXPLICIT, make_mesh, place

SPECS = P("data"), P(), P("model")


def loss(x, scale, vocabulary, **options):
    heads = jk.rms_norm(x, scale)[:, :, None]
    out = jk.dot_product_attention(heads, heads, heads, is_causal=True)[:, :, 0]
    return jk.linear_cross_entropy(out, vocabulary, x.argmax(-1), reduction="none", **options)


def run(function, arguments):
    events = []

    def listen(event, **_):
        events.append(event)

    step = jax.jit(jax.value_and_grad(lambda *xs: function(*xs).mean(), (0, 1, 2)))
    lowered = step.lower(*arguments)
    jax.monitoring.register_event_listener(listen)
    compiled = lowered.compile()
    hit = "/jax/compilation_cache/cache_hits" in events
    return {"hit": hit, "loss": float(compiled(*arguments)[0])}


def main(folder, platform):
    jax.config.update("jax_num_cpu_devices", 4)
    if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms:
        jax.config.update("jax_platforms", f"{jax.config.jax_platforms},cpu")
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    rng = np.random.default_rng(0)
    arguments = [rng.normal(size=x).astype(np.float32) for x in ((2, 4, 8), (8,), (10, 8))]
    manual = functools.partial(loss, axis_name="model")
    manual = jax.shard_map(manual, in_specs=SPECS, out_specs=P("data"))

    def on_mesh(function, kind):
        mesh = make_mesh(kind)
        with jax.set_mesh(mesh):
            return run(function, place(mesh, arguments, SPECS))

    jax.config.update("jax_disable_most_optimizations", platform == "cpu")
    results = {
        "one device": run(loss, jax.device_put(arguments, jax.devices(platform)[0])),
        "explicit": on_mesh(loss, EXPLICIT),
        "manual": on_mesh(manual, EXPLICIT),
    }
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    results["auto"] = on_mesh(loss, AUTO)
    results["auto with another option"] = on_mesh(functools.partial(loss, z_loss=0.5), AUTO)
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
