"""examples/generate.py on quantized checkpoints, against the floats that they stand for."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import checkpoints
import generate
import jaxkern as jk
import perplexity
from checkpoints import oracle_logits
from serving.architectures import load
from serving.checkpoint import Checkpoint
from serving_trial import prompt_logits, relative_error

pytestmark = pytest.mark.host

W = jk.QuantizedWeight
PROMPT = list(b"Four bits")
# 160 rows make a short last group, and also 4 equal ones.
GROUP = 48
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4"}


def compressed(group=(), **weights):
    weights = {"num_bits": 4, "group_size": GROUP, **weights}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, **dict(group)}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized"} | {
        "config_groups": groups
    }


def random_layer(random, config, n, k):
    """The tensors of a layer with `n` outputs and `k` inputs, and the weight that they hold."""

    def words(*shape):
        return random.integers(-(2**31), 2**31, shape, np.int32)

    g, options = -(-k // GROUP), {"group_size": GROUP}
    scales = random.uniform(0.01, 0.03, (g, n)).astype(np.float16)
    if config["quant_method"] == "fp8":
        scales = random.uniform(0.1, 0.2, (-(-n // 128), -(-k // 128))).astype(np.float32)
        weight = random.normal(size=(n, k)).astype(jnp.float8_e4m3fn)
        return {"weight": weight, "weight_scale_inv": scales}, W.from_fp8_blocks(weight, scales)
    if config["quant_method"] == "awq":
        layer = {"qweight": words(k, n // 8), "qzeros": words(g, n // 8), "scales": scales}
        return layer, W.from_awq(**layer, **options)
    if config["quant_method"] == "gptq":
        layer = {"qweight": words(k // 8, n), "qzeros": words(g, n // 8), "scales": scales}
        if config.get("desc_act"):
            # Layers on one input mostly share an order, but need not.
            orders = np.random.default_rng(0) if config.get("meta") == "one order" else random
            layer["g_idx"] = (orders.permutation(k) // GROUP).astype(np.int32)
        version = 2 if config.get("checkpoint_format") == "gptq_v2" else 1
        return layer, W.from_gptq(**layer, **options, version=version)
    layer = {"weight_packed": words(n, k // 8), "weight_scale": scales.T.copy()}
    layer |= {"weight_zero_point": words(n // 8, g), "weight_shape": np.array([n, k])}
    return layer, W.from_compressed_tensors(**layer, **options)


def write(folder, architecture, config):
    """Quantizes the first layer's projections. Returns the stored tensors, and their floats."""
    floats = checkpoints.write(folder, architecture, quantization_config=config)
    stored, random = dict(floats), np.random.default_rng(1)
    for name in filter(re.compile(r"model\.layers\.0\..*_proj(\.weight)?").fullmatch, list(floats)):
        if config != MXFP4:
            layer, weight = random_layer(random, config, *stored.pop(name).shape)
            stored |= {name.removesuffix("weight") + key: x for key, x in layer.items()}
            floats[name] = np.asarray(jk.dequantize(weight, np.float32)).T
        elif "experts" in name:
            experts, k, n = stored.pop(name).shape
            blocks = random.integers(256, size=(experts, n, k // 32, 16), dtype=np.uint8)
            scales = random.integers(121, 126, blocks.shape[:-1], np.uint8)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats[name] = np.asarray(jk.dequantize(W.from_mxfp4(blocks, scales), np.float32))
    save_file(stored, folder / "model.safetensors")
    return stored, floats


def quantized_leaves(tree):
    leaves = jax.tree.leaves(tree, is_leaf=lambda leaf: isinstance(leaf, W))
    return [leaf for leaf in leaves if isinstance(leaf, W)]


def assert_refused(cause, folder, *arguments):
    with pytest.raises(SystemExit, match=rf"^error: .*{cause}.*\Z"):
        generate.main(["--model", str(folder), *arguments, "a"])


@pytest.mark.parametrize(
    ("architecture", "config", "matrices"),
    [
        ("llama", GPTQ | {"desc_act": True, "meta": "one order"}, 4),
        ("qwen3_moe", GPTQ | {"desc_act": True, "checkpoint_format": "gptq_v2"}, 7),
        ("llama", AWQ, 4),
        ("qwen3_moe", compressed(symmetric=False), 5),
        ("llama", FP8, 7),
        ("gpt_oss", MXFP4, 3),
    ],
    ids=["gptq", "gptq, many orders", "awq", "compressed-tensors", "fp8", "mxfp4"],
)
def test_a_checkpoint_stays_quantized_and_gives_the_logits_of_its_floats(
    tmp_path, architecture, config, matrices
):
    _, floats = write(tmp_path, architecture, config)
    model = load(Checkpoint(str(tmp_path)), "float32")
    # Projections share a matrix unless their orders differ, or a block would straddle two.
    assert len(quantized_leaves(model)) == matrices
    error = relative_error([prompt_logits(model, PROMPT)], [oracle_logits(floats, PROMPT)])
    assert error < 16 * float(jnp.finfo("float32").eps)


@pytest.mark.parametrize(
    ("architecture", "format", "matrices"), [("qwen3_moe", "int4", 10), ("gpt_oss", "mxfp4", 11)]
)
def test_quantizing_covers_experts_and_spares_routers(tmp_path, architecture, format, matrices):
    checkpoints.write(tmp_path, architecture)
    checkpoint = Checkpoint(str(tmp_path))
    floats, model = load(checkpoint), load(checkpoint, quantize=format)
    assert [leaf.format for leaf in quantized_leaves(model)] == [format] * matrices
    assert generate.precision(model) == f"{model.embedding.dtype} with {format} matrices"
    np.testing.assert_array_equal(model.layers[0].router.weight, floats.layers[0].router.weight)
    expected = jk.quantize(floats.layers[0].mlp_in.weight[1], format=format)
    jax.tree.map(np.testing.assert_array_equal, model.layers[0].mlp_in.weight[1], expected)


def test_int8_is_short_for_quantize_int8():
    flags = [], ["--int8"], ["--quantize", "fp8"]
    assert [generate.parse_arguments(x).quantize for x in flags] == [None, "int8", "fp8"]


def test_perplexity_tries_every_format_unless_the_checkpoint_has_one(tmp_path, capsys, monkeypatch):
    def by_format(model, tokens):
        formats = "".join({leaf.format for leaf in quantized_leaves(model)})
        return 10 + ["", "int8", "fp8", "int4", "mxfp4"].index(formats)

    monkeypatch.setattr(perplexity, "perplexity", by_format)
    (tmp_path / "text").write_text("abc")
    arguments = [str(tmp_path / "text"), "--model", str(tmp_path)]
    checkpoints.write(tmp_path, "llama")
    perplexity.main(arguments)
    costs = re.findall(r"(\w+) +\S+, (\S+)\.00%", capsys.readouterr().out)
    assert costs == [("int8", "+10"), ("fp8", "+20"), ("int4", "+30"), ("mxfp4", "+40")]
    write(tmp_path, "llama", AWQ)
    perplexity.main(arguments)
    assert capsys.readouterr().out.endswith("Original   13.000\n")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method for llama is bitsandbytes; .* gptq, awq"),
        (MXFP4, "quant_method for llama is mxfp4"),
        (GPTQ | {"bits": 8}, "bits is 8; supported: 4"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is marlin"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format is True"),
        (GPTQ | {"rotation": "hadamard"}, "rotation is hadamard"),
        (GPTQ | {"meta": {"rotation": "random"}}, "rotation is random"),
        (AWQ | {"version": "gemv"}, "version is gemv"),
        (AWQ | {"backend": "llm-awq"}, "version is llm-awq"),
        (AWQ | {"zero_point": False}, "zero_point is False"),
        (FP8 | {"weight_block_size": None}, "weight_block_size is None"),
        (FP8 | {"activation_scheme": "static"}, "activation_scheme is static"),
        (compressed() | {"format": "float-quantized"}, "format is float-quantized"),
        (compressed() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme is"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "it has a transform_config"),
        (compressed() | {"config_groups": {}}, "config_groups has 0 schemes"),
        (compressed({"input_activations": {"num_bits": 8}}), "input_activations is"),
        (compressed(num_bits=8), "num_bits is 8"),
        (compressed(type="float"), "type is float"),
        (compressed(strategy="tensor"), "strategy is tensor"),
    ],
)
def test_a_scheme_that_is_lacking_is_refused_before_any_weight_is_read(tmp_path, config, cause):
    settings = {"model_type": "llama", "quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert_refused(f"unsupported quantization: {cause}", tmp_path)


def test_a_quantized_checkpoint_is_not_quantized_again(tmp_path):
    checkpoints.write(tmp_path, "llama", quantization_config=AWQ)
    assert_refused("already quantized", tmp_path, "--int8")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"g_idx": None}, "tensor layers.0.self_attn.q_proj.g_idx, which the weights lack"),
        ({"g_idx": np.full(64, 2, np.int32)}, r"import .*q_proj: g_idx must lie in \[0, 2\)"),
        ({"qzeros": np.ones((2, 32), np.float32)}, "import .*q_proj: qzeros must be int32"),
        (
            {"qweight": np.ones((12, 256), np.int32), "g_idx": np.arange(96) // GROUP},
            r"q_proj unpacks to \(96, 256\), but config.json implies \(64, 256\)",
        ),
        ({"bias": np.ones(256, np.float16)}, "hold layers.0.self_attn.q_proj.bias"),
    ],
)
def test_tensors_that_do_not_fit_the_scheme_are_named(tmp_path, changes, cause):
    stored, _ = write(tmp_path, "llama", GPTQ | {"desc_act": True})
    stored |= {f"model.layers.0.self_attn.q_proj.{key}": x for key, x in changes.items()}
    save_file({k: x for k, x in stored.items() if x is not None}, tmp_path / "model.safetensors")
    assert_refused(cause, tmp_path)


@pytest.mark.parametrize(
    ("named", "word", "actual"), [("gptq", 0x88888888, "gptq_v2"), ("gptq_v2", 0x77777777, "gptq")]
)
def test_symmetric_zero_points_show_the_wrong_gptq_format(tmp_path, named, word, actual):
    stored, _ = write(tmp_path, "llama", GPTQ | {"checkpoint_format": named})
    stored["model.layers.0.self_attn.q_proj.qzeros"].view(np.uint32)[:] = word
    save_file(stored, tmp_path / "model.safetensors")
    assert_refused(rf"q_proj: its zero points .* config.json to {actual}\Z", tmp_path)


@pytest.mark.parametrize(
    ("quantizer", "word"),
    [(["gptqmodel:4.0.0"], 0x4444443F), ("gptqmodel:0.9.8", 0x4444443F), (None, 0x4444444F)],
)
def test_a_zero_point_of_0_is_read_as_its_quantizer_wrote_it(tmp_path, quantizer, word):
    stored, _ = write(tmp_path, "llama", GPTQ | {"meta": {"quantizer": quantizer}})
    stored["model.layers.0.self_attn.o_proj.qzeros"][:] = word
    save_file(stored, tmp_path / "model.safetensors")
    zero_points = load(Checkpoint(str(tmp_path))).layers[0].attention_out.weight.zero_points
    assert (zero_points.reshape(-1, 8) == np.array([0, 5, 5, 5, 5, 5, 5, 5])).all()


@pytest.mark.parametrize(
    ("config", "layer", "cause"),
    [
        (None, "layers.0.mlp.gate", "gate.qweight is quantized, but .* no quantization_config"),
        (AWQ, "embed_tokens", "embed_tokens.qweight is a quantized embedding"),
        (AWQ, "layers.0.mlp.experts.0.gate_proj", "only one of .*0.gate_proj and .*1.gate_proj"),
        (AWQ, "layers.0.mlp.experts.2.gate_proj", "only one of .*0.gate_proj and .*2.gate_proj"),
    ],
)
def test_a_layer_that_cannot_be_quantized_is_not_called_missing(tmp_path, config, layer, cause):
    stored = checkpoints.write(tmp_path, "qwen3_moe", quantization_config=config)
    stored[f"model.{layer}.qweight"] = stored.pop(f"model.{layer}.weight").view(np.int32)
    save_file(stored, tmp_path / "model.safetensors")
    assert_refused(cause, tmp_path)


def test_a_packers_bias_of_zeros_is_dropped(tmp_path):
    stored, _ = write(tmp_path, "llama", GPTQ)
    stored["model.layers.0.self_attn.o_proj.bias"] = np.zeros(checkpoints.WIDTH, np.float16)
    save_file(stored, tmp_path / "model.safetensors")
    assert load(Checkpoint(str(tmp_path))).layers[0].attention_out.bias is None
