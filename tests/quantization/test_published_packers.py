"""The importers against other projects' packers and unpackers. Skipped without those."""

import types

import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import QuantizedWeight as W

pytestmark = pytest.mark.host

K, N, GROUP_SIZE = 128, 96, 32
# Fixtures and tests import, since that takes seconds, which every worker would spend collecting.
need = pytest.importorskip


def arrays(torch, *tensors):
    """Through their bits, since PyTorch converts neither bfloat16 nor fp8 to NumPy."""

    def convert(x):
        bits = x.flatten().view(torch.uint8).numpy()
        return bits.view(jnp.dtype(str(x.dtype).removeprefix("torch."))).reshape(x.shape)

    return list(map(convert, tensors))


def assert_is(w, expected):
    np.testing.assert_array_equal(jk.dequantize(w, np.float32), expected.detach().float())


def layer_on_a_grid(torch):
    """A layer that 4 bits hold exactly, in float16 too, and its `[N, G]` scales and zeros."""
    scales = torch.randint(1, 64, (N, K // GROUP_SIZE)) / 1024
    zeros = torch.randint(1, 16, scales.shape)  # GPTQ's packers cannot store 0.
    levels = torch.randint(16, (N, K)) - zeros.repeat_interleave(GROUP_SIZE, 1)
    layer = torch.nn.Linear(K, N, bias=False)
    layer.weight.data = levels * scales.repeat_interleave(GROUP_SIZE, 1)
    return layer, scales, zeros


@pytest.mark.parametrize(("version", "module"), [(1, "qlinear_torch_zp"), (2, "qlinear_torch")])
def test_gptq_from_auto_round(torch, version, module):
    packer = need(f"auto_round_extension.torch.{module}").QuantLinear
    layer, scales, zeros = layer_on_a_grid(torch)
    packed = packer(4, GROUP_SIZE, K, N, bias=False, g_idx=True)
    packed.device = "cpu"
    packed.pack(layer, scales, zeros, device="cpu")
    tensors = arrays(torch, packed.qweight, packed.qzeros, packed.scales)
    assert_is(W.from_gptq(*tensors, version=version), layer.weight.T)

    for g_idx in (packed.g_idx[torch.randperm(K)], torch.randint(K // GROUP_SIZE, (K,))):
        packed.g_idx = g_idx
        assert_is(W.from_gptq(*tensors, g_idx.numpy(), version=version), packed(torch.eye(K)))


def test_awq_from_auto_round(torch):
    packer = need("auto_round.export.export_to_awq.utils").WQLinear_GEMM
    layer, scales, zeros = layer_on_a_grid(torch)
    packed = packer.from_linear(layer, 4, GROUP_SIZE, scales=scales.T, zeros=zeros.T, device="cpu")
    tensors = arrays(torch, packed.qweight, packed.qzeros, packed.scales)
    assert_is(W.from_awq(*tensors), layer.weight.T)


def test_awq_as_compressed_tensors_converts_it(torch):
    converter = need("compressed_tensors.entrypoints.convert.converters.autoawq").AutoAWQConverter
    qweight, qzeros = (torch.randint(-(2**31), 2**31, (x, N // 8)).int() for x in (K, 4))
    awq = {"x.qweight": qweight, "x.qzeros": qzeros, "x.scales": torch.randn(4, N).half()}
    w = W.from_awq(*arrays(torch, *awq.values()))
    state = converter(group_size=GROUP_SIZE).process(awq)
    state = {k.removeprefix("x."): x.float() if "scale" in k else x for k, x in state.items()}
    compressor, scheme = compression("pack-quantized", group_size=GROUP_SIZE, symmetric=False)
    assert_is(w, compressor.decompress(state, scheme)["weight"].T)


def compression(format, **options):
    module = need("compressed_tensors.quantization")
    weights = module.QuantizationArgs(num_bits=4, **options)
    compressor = need("compressed_tensors").BaseCompressor.get_value_from_registry(format)
    return compressor, module.QuantizationScheme(targets=["Linear"], weights=weights)


def calibrated(weight, scheme):
    grouped = weight.unflatten(-1, (-1, scheme.weights.group_size or weight.shape[-1]))
    find = need("compressed_tensors.quantization.utils").calculate_qparams
    scale, zero_point = find(grouped.amin(-1), grouped.amax(-1), scheme.weights)
    return {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("shape", "options"), [((N, K), {"group_size": 32}), ((13, 45), {"strategy": "channel"})]
)
def test_compressed_tensors(torch, shape, options, symmetric):
    compressor, scheme = compression("pack-quantized", symmetric=symmetric, **options)
    state = compressor.compress(calibrated(torch.randn(shape) + 0.5, scheme), scheme)
    w = W.from_compressed_tensors(**dict(zip(state, arrays(torch, *state.values()), strict=True)))
    assert_is(w, compressor.decompress(state, scheme)["weight"].T)


def test_mxfp4_as_transformers_reads_it(torch):
    unpack = need("transformers.integrations.mxfp4").convert_moe_packed_tensors
    blocks = torch.randint(256, (3, N, K // 32, 16), dtype=torch.uint8)
    scales = torch.randint(2, 253, blocks.shape[:-1], dtype=torch.uint8)
    assert_is(
        W.from_mxfp4(*arrays(torch, blocks, scales)), unpack(blocks, scales, dtype=torch.float32)
    )


def test_mxfp4_from_compressed_tensors_is_what_quantize_gives(torch):
    options = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8}
    compressor, scheme = compression("mxfp4-pack-quantized", **options)
    weight = torch.randn(N, K)
    state = compressor.compress(calibrated(weight, scheme), scheme)
    blocks, scales = arrays(torch, state["weight_packed"], state["weight_scale"])
    expected = compressor.decompress(state, scheme)["weight"].T
    assert_is(W.from_mxfp4(blocks.reshape(N, -1, 16), scales), expected)
    assert_is(jk.quantize(weight.T.numpy(), format="mxfp4"), expected)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_fp8_from_transformers(torch, scale_fmt):
    module = need("transformers.integrations.finegrained_fp8")
    config = need("transformers").FineGrainedFP8Config(scale_fmt=scale_fmt)
    quantizer = types.SimpleNamespace(quantization_config=config)
    weight = torch.randn(2, 256, 384) * torch.logspace(-3, 1, 384)
    tensors = module.Fp8Quantize(quantizer).convert({"x.weight": [weight]}).values()
    expected = module.Fp8Dequantize(quantizer)._dequantize_one(*tensors, torch.float32)
    assert_is(W.from_fp8_blocks(*arrays(torch, *tensors)), expected.mT)


def test_fp8_with_short_blocks_as_compressed_tensors_reads_it(torch):
    module = need("compressed_tensors.entrypoints.convert.converters.fp8block_dequantizer")
    weight, scales = torch.randn(200, 300).to(torch.float8_e4m3fn), torch.rand(2, 3)
    converter = module.FP8BlockDequantizer(targets=["x"], dtype=torch.float32)
    expected = converter.process({"x.weight": weight, "x.weight_scale_inv": scales})["x.weight"]
    assert_is(W.from_fp8_blocks(*arrays(torch, weight, scales)), expected.T)
