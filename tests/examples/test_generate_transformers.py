"""examples/generate.py against Hugging Face transformers, in float32. Skipped without PyTorch.

`JAXKERN_DOWNLOAD_MODELS=1` adds two published checkpoints, which take 0.8 GB.
"""

import json
import os
import types

import numpy as np
import pytest

import generate
from serving.architectures import load
from serving.checkpoint import Checkpoint
from serving.command_line import MODEL
from serving.rope import read_rope
from serving.text import Tokenizer
from serving_trial import every_logit, generated, relative_error

downloads = pytest.mark.skipif(
    os.environ.get("JAXKERN_DOWNLOAD_MODELS") != "1", reason="needs JAXKERN_DOWNLOAD_MODELS=1"
)

# TF32 anywhere would give about 1e-3.
TOLERANCE = 2e-5
LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0} | {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0} | {
    "original_max_position_embeddings": 64
}
SMALL = {
    "gpt2": {"n_embd": 128, "n_head": 2, "n_layer": 2, "n_positions": 256},
    "llama": LLAMA | {"head_dim": 128, "rope_parameters": LLAMA_3_ROPE},
    "mistral": LLAMA | {"sliding_window": 20},
    "ministral": LLAMA
    | {"head_dim": 64, "sliding_window": 20}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen2": LLAMA
    | {"tie_word_embeddings": True}
    | {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "qwen3": LLAMA
    | {"head_dim": 32, "attention_bias": True, "tie_word_embeddings": True}
    | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    | {"rope_parameters": YARN},
    "qwen3_moe": LLAMA
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    | {"norm_topk_prob": True},
    "gpt_oss": LLAMA
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 20}
    | {"rope_parameters": YARN | {"truncate": False}},
}


# A fixture, since the import takes seconds, which every worker would spend while collecting.
@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")


def assert_matches_transformers(name, prompts, count, page_sizes, original=None):
    """`original` is the checkpoint for transformers, if it is another."""
    import torch
    import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        original or name, dtype=torch.float32
    )
    theirs.generation_config.eos_token_id = None
    sequences = [
        theirs.generate(row, attention_mask=row >= 0, max_new_tokens=count, do_sample=False)
        for row in (torch.tensor([prompt]) for prompt in prompts)
    ]
    with torch.no_grad():
        expected = [theirs(sequence).logits[0].numpy() for sequence in sequences]
    greedy = [sequence[0, -count:].tolist() for sequence in sequences]

    ours = load(Checkpoint(name), "float32")
    for page_size in page_sizes:
        error = relative_error(every_logit(ours, prompts, greedy, page_size), expected)
        print(f"{name}, page size {page_size}: logits differ by {error:.1e} of the largest")
        assert error < TOLERANCE
        assert generated(ours, prompts, count, page_size=page_size) == greedy


def initialized(architecture, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    common = {"vocab_size": 501, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.08}
    config = transformers.AutoConfig.for_model(
        architecture, **common | SMALL[architecture] | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Biases start at 0 and scales at 1, where leaving them out would go unnoticed.
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith("bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def random_prompts():
    random = np.random.default_rng(0)
    return [random.integers(501, size=length).tolist() for length in (1, 181, 17)]


@pytest.mark.parametrize(
    ("architecture", "page_size", "changes"),
    [
        ("gpt2", None, {}),
        ("llama", None, {}),
        ("llama", 16, {}),
        ("mistral", 7, {}),
        ("ministral", None, {}),
        ("qwen2", None, {}),
        ("qwen3", 16, {}),
        ("qwen3_moe", None, {}),
        ("qwen3_moe", 16, {"norm_topk_prob": False, "decoder_sparse_step": 2}),
        ("gpt_oss", 16, {}),
    ],
)
def test_a_checkpoint_that_transformers_initializes(
    transformers, tmp_path, architecture, page_size, changes
):
    initialized(architecture, **changes).save_pretrained(tmp_path, max_shard_size="2MB")
    assert_matches_transformers(str(tmp_path), random_prompts(), 24, [page_size])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"truncate": False, "beta_fast": 4.0, "beta_slow": 2.0},
        {"truncate": False, "beta_fast": 2.0, "beta_slow": 2.0},
        {"attention_factor": 0.9},
        {"mscale": 0.7, "mscale_all_dim": 1.2},
        {"mscale": 0.7},
        {"factor": 32.0, "rope_theta": 1.5e5, "original_max_position_embeddings": 4096},
    ],
)
def test_yarn(transformers, changes):
    config = transformers.Qwen3Config(rope_parameters=YARN | changes)
    expected = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["yarn"](config)
    for ours, theirs in zip(read_rope(config.to_dict(), config.head_dim), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


# Each packer takes an `[outputs, inputs]` weight. It gives another project's tensors for one like
# it, and the floats that this project reads back.
def on_a_grid(torch, weight):
    scales = torch.randint(8, 20, (len(weight), weight.shape[1] // 32)) / 1024
    zeros = torch.randint(6, 10, scales.shape)
    levels = torch.randint(16, weight.shape) - zeros.repeat_interleave(32, 1)
    layer = torch.nn.Linear(*weight.T.shape, bias=False)
    layer.weight.data = levels * scales.repeat_interleave(32, 1)
    return layer, scales, zeros


def pack_gptq(torch, weight):
    packer = pytest.importorskip("auto_round_extension.torch.qlinear_torch_zp").QuantLinear
    packed = packer(4, 32, *weight.T.shape, bias=False, g_idx=True)
    packed.device = "cpu"
    packed.pack(*on_a_grid(torch, weight), device="cpu")
    packed.g_idx = packed.g_idx[torch.randperm(weight.shape[1])]
    tensors = {f".{key}": getattr(packed, key) for key in ("qweight", "qzeros", "scales", "g_idx")}
    return tensors, packed(torch.eye(weight.shape[1])).T


def pack_awq(torch, weight):
    packer = pytest.importorskip("auto_round.export.export_to_awq.utils").WQLinear_GEMM
    layer, scales, zeros = on_a_grid(torch, weight)
    packed = packer.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T, device="cpu")
    return {
        f".{key}": getattr(packed, key) for key in ("qweight", "qzeros", "scales")
    }, layer.weight


def compressed_config():
    module = pytest.importorskip("compressed_tensors.quantization")
    weights = module.QuantizationArgs(num_bits=4, group_size=32, symmetric=False)
    groups = {"group_0": module.QuantizationScheme(targets=["Linear"], weights=weights)}
    return module.QuantizationConfig(config_groups=groups, format="pack-quantized")


def pack_compressed_tensors(torch, weight):
    scheme = compressed_config().config_groups["group_0"]
    from compressed_tensors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    scale, zero = calculate_qparams(*weight.unflatten(1, (-1, 32)).aminmax(dim=2), scheme.weights)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    state = compressor.compress(state, scheme)
    floats = compressor.decompress(state, scheme)["weight"]
    return {f".{key}": tensor for key, tensor in state.items()}, floats


def pack_fp8(torch, weight):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = types.SimpleNamespace(quantization_config=FineGrainedFP8Config())
    state = Fp8Quantize(quantizer).convert({"x.weight": [weight]})
    floats = Fp8Dequantize(quantizer)._dequantize_one(*state.values(), torch.float32)
    return {key.removeprefix("x"): tensor for key, tensor in state.items()}, floats


def pack_mxfp4(torch, weight):
    """Of gpt-oss's `[experts, inputs, outputs]`. The codes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, floats


@pytest.mark.host
@pytest.mark.parametrize(
    ("architecture", "pack", "describe"),
    [
        ("qwen3_moe", pack_gptq, lambda t: t.GPTQConfig(4, group_size=32, desc_act=True).to_dict()),
        ("qwen2", pack_awq, lambda t: t.AwqConfig(group_size=32).to_dict()),
        ("qwen3", pack_compressed_tensors, lambda t: compressed_config().model_dump(mode="json")),
        ("qwen3_moe", pack_fp8, lambda t: t.FineGrainedFP8Config().to_dict()),
        ("gpt_oss", pack_mxfp4, lambda t: t.Mxfp4Config().to_dict()),
    ],
    ids=["gptq", "awq", "compressed-tensors", "fp8", "mxfp4"],
)
def test_a_checkpoint_that_others_pack(transformers, tmp_path, architecture, pack, describe):
    import torch
    from safetensors.torch import load_file, save_file

    original, quantized = tmp_path / "original", tmp_path / "quantized"
    # With a g_idx, auto-round's forward pass takes no more outputs than inputs.
    changes = {"moe_intermediate_size": LLAMA["hidden_size"]} if pack is pack_gptq else {}
    initialized(architecture, **changes).save_pretrained(original)
    floats = load_file(original / "model.safetensors")
    stored = dict(floats)
    ending = "_proj" if architecture == "gpt_oss" else "_proj.weight"
    for name in [name for name in floats if name.endswith(ending)]:
        tensors, weight = pack(torch, stored.pop(name))
        stored |= {name.removesuffix(".weight") + key: x.contiguous() for key, x in tensors.items()}
        floats[name] = weight.detach().float().contiguous()
    assert stored.keys() != floats.keys()

    quantized.mkdir()
    save_file(stored, quantized / "model.safetensors")
    (original / "model.safetensors").unlink()  # The tensors are still mapped from it.
    save_file(floats, original / "model.safetensors")
    config = json.loads((original / "config.json").read_text())
    config["quantization_config"] = describe(transformers)
    (quantized / "config.json").write_text(json.dumps(config))
    assert_matches_transformers(str(quantized), random_prompts(), 24, [16], original)


@downloads
@pytest.mark.parametrize("name", ["openai-community/gpt2", MODEL])
def test_a_published_checkpoint(transformers, name):
    prompts = [Tokenizer(Checkpoint(name)).encode(prompt) for prompt in generate.PROMPTS]
    assert prompts == transformers.AutoTokenizer.from_pretrained(name)(generate.PROMPTS).input_ids
    assert_matches_transformers(name, prompts, 32, [None, 16])


@downloads
def test_a_published_chat_template(transformers):
    expected = transformers.AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        [{"role": "user", "content": "Why?"}], add_generation_prompt=True, return_dict=False
    )
    assert Tokenizer(Checkpoint(MODEL)).encode_chat("Why?") == expected
