"""examples/generate.py and perplexity.py, on random checkpoints and without a network."""

import codecs
import io
import json
import re
import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import checkpoints
import generate
import jaxkern as jk
import perplexity
from checkpoints import oracle_greedy, oracle_logits
from serving import InputError
from serving.architectures import load
from serving.checkpoint import Checkpoint
from serving.display import Display
from serving.engine import Request, Sampling
from serving.text import TextStream, Tokenizer
from serving_trial import every_logit, generated, relative_error, served

PROMPTS = [list(text) for text in (b"A", b"Unequal lengths, this one the most", b"and padding")]


def random_model(folder, architecture="llama", dtype="float32", **options):
    tensors = checkpoints.write(folder, architecture)
    return tensors, load(Checkpoint(str(folder)), dtype, **options)


def error_against_the_oracle(tensors, model, page_size, **options):
    actual = every_logit(model, PROMPTS, [list(b"then")] * 3, page_size)
    expected = [oracle_logits(tensors, [*prompt, *b"then"], **options) for prompt in PROMPTS]
    return relative_error(actual, expected)


@pytest.mark.parametrize(
    ("architecture", "dtype", "page_size"),
    [("gpt2", "float32", None), ("llama", "float32", 5), ("llama", "bfloat16", None)],
)
def test_logits_match_the_oracle(tmp_path, architecture, dtype, page_size):
    tensors, model = random_model(tmp_path, architecture, dtype)
    # About sixteen roundings lie between a token and its logits.
    assert error_against_the_oracle(tensors, model, page_size) < 16 * float(jnp.finfo(dtype).eps)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_a_mixture_of_experts_is_served_with_the_oracles_tokens(tmp_path, architecture):
    tensors, model = random_model(tmp_path, architecture)
    tokens = generated(model, PROMPTS, 6, batch=8, budget=8)
    assert tokens == [oracle_greedy(tensors, prompt, 6) for prompt in PROMPTS]


def test_the_engine_takes_arrays_and_options_of_none_and_refuses_by_name(tmp_path):
    _, model = random_model(tmp_path, "gpt2")
    usual = Request("usual", PROMPTS[2], 4, Sampling(0.7))
    other = Request("other", np.array(PROMPTS[2]), 4, Sampling(0.7, None, None, None))
    engine = served(model, [usual, other])
    assert len(usual.generated) == 4 and other.generated == usual.generated
    for cause, arguments in {
        "holds the token -1": ([5, -1], 1),
        "is longer than the model's 64 positions": ([5] * 62, 4),
        "must have a temperature": ([5], 1, Sampling(-1.0)),
    }.items():
        with pytest.raises(InputError, match=f"^bad {cause}"):
            engine.submit(Request("bad", *arguments))


@pytest.mark.parametrize("stored", [None, 1, 2], ids=["absent", "a copy", "another"])
def test_a_tied_head_is_stored_once_unless_it_differs(tmp_path, stored):
    tensors = checkpoints.write(tmp_path, "llama", tie_word_embeddings=True)
    del tensors["lm_head.weight"]
    if stored:
        tensors["lm_head.weight"] = stored * tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    model = load(Checkpoint(str(tmp_path)), "float32")
    tables = [leaf for leaf in jax.tree.leaves(model) if checkpoints.VOCABULARY in leaf.shape]
    assert len(tables) == (stored or 1)


SLIDING, FULL = "sliding_attention", "full_attention"
QKV, MLP = ["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj", "down_proj"]
MISTRAL, QWEN2 = {"model_type": "mistral"}, {"model_type": "qwen2", "biases": QKV}
BACKWARD_RAMP = {"low_freq_factor": 4.0, "high_freq_factor": 1.0}


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        (MISTRAL | {"sliding_window": 5, "layer_types": [SLIDING, FULL]}, (5, None)),
        (
            QWEN2 | {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1},
            (None, 5),
        ),
        ({"attention_bias": True, "biases": [*QKV, "o_proj"]}, (None, None)),
        ({"mlp_bias": True, "biases": MLP}, (None, None)),
    ],
)
def test_each_layer_has_the_window_and_biases_of_its_config(tmp_path, changes, windows):
    tensors = checkpoints.write(tmp_path, "llama", **changes)
    model = load(Checkpoint(str(tmp_path)), "float32")
    error = error_against_the_oracle(tensors, model, None, windows=windows)
    assert error < 16 * float(jnp.finfo("float32").eps)


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        (MISTRAL, 4096),
        (MISTRAL | {"sliding_window": None}, None),
        (MISTRAL | {"sliding_window": 5, "layer_types": [FULL, FULL]}, None),
        (QWEN2 | {"sliding_window": 5, "max_window_layers": 0}, None),
    ],
)
def test_a_missing_window_is_not_a_null_or_unused_one(tmp_path, changes, window):
    checkpoints.write(tmp_path, "llama", **changes)
    assert load(Checkpoint(str(tmp_path))).config.windows == (window, window)


@pytest.mark.parametrize(
    ("generation", "stops"), [(None, [7]), ({"eos_token_id": [8, 9]}, [8, 9]), ({}, [])]
)
def test_the_generation_config_decides_where_a_text_ends(tmp_path, generation, stops):
    checkpoints.write(tmp_path, "llama", eos_token_id=7)
    if generation is not None:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    assert Checkpoint(str(tmp_path)).stop_tokens() == stops


def test_int8_covers_every_layers_matrices_and_costs_only_its_rounding(tmp_path):
    tensors, model = random_model(tmp_path, "gpt2", "float16", quantize="int8")
    leaves = jax.tree.leaves(model, is_leaf=lambda leaf: isinstance(leaf, jk.QuantizedWeight))
    matrices = sum(isinstance(leaf, jk.QuantizedWeight) for leaf in leaves)
    assert matrices == 4 * checkpoints.LAYERS
    assert error_against_the_oracle(tensors, model, 16) < matrices / 254


@pytest.mark.parametrize(("architecture", "page_size"), [("gpt2", 4), ("llama", None)])
def test_greedy_tokens_match_the_oracle_across_chunks(tmp_path, architecture, page_size):
    tensors, model = random_model(tmp_path, architecture)
    tokens = generated(model, PROMPTS, 10, page_size=page_size, budget=8)
    assert tokens == [oracle_greedy(tensors, prompt, 10) for prompt in PROMPTS]


def test_each_sequence_stops_alone_and_the_last_ends_the_generation(tmp_path):
    tensors, model = random_model(tmp_path)
    free = [oracle_greedy(tensors, prompt, 10) for prompt in PROMPTS]
    stops = [tokens[end] for tokens, end in zip(free, (1, 6, 3), strict=True)]
    ends = [min(i for i, token in enumerate(tokens) if token in stops) for tokens in free]
    assert len(set(ends)) > 1

    actual = generated(model, PROMPTS, 10, stop_tokens=stops)
    assert actual == [tokens[:end] for tokens, end in zip(free, ends, strict=True)]


def test_a_text_depends_on_its_own_key_and_options_alone(tmp_path):
    _, model = random_model(tmp_path)

    def request(key, **sampling):
        return Request("", PROMPTS[2], 8, Sampling(temperature=1.0, **sampling), (0, key))

    requests = [request(1), request(2, top_k=1), request(3), request(4, top_p=0), request(1)]
    served(model, requests, batch=3, budget=16)
    first, top_k, other, top_p, again = (x.generated for x in requests)
    assert first == again != other != top_k == top_p


def test_a_prompt_that_the_pool_cannot_hold_is_refused_and_the_others_finish(tmp_path, capsys):
    checkpoints.write(tmp_path, "llama")
    options = ["--model", tmp_path, "--page-size", 4, "--pages", 2, "--fp8-cache"]
    assert_refused("prompt 2 needs 4 pages of 4 tokens", *options, "a", "far too long", "bc")
    output = capsys.readouterr().out
    assert re.search(
        r"2 pages of 4, float8_e4m3fn.*Prompts +3 tokens.*Generated +8 tokens", output, re.DOTALL
    )


@pytest.mark.parametrize(("prompt", "count"), [([], 3), ([1], 0)])
def test_the_engine_refuses_a_request_for_nothing(tmp_path, prompt, count):
    with pytest.raises(InputError, match="second must have a prompt"):
        served(
            random_model(tmp_path)[1],
            [Request("second", prompt, count), Request("", [1], 4)],
            budget=2,
        )


def test_shards_in_bfloat16_load_like_one_file(tmp_path):
    tensors, whole = random_model(tmp_path, dtype="bfloat16")
    (tmp_path / "model.safetensors").unlink()
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        shard = {name: tensors[name].astype(jnp.bfloat16) for name in files if files[name] == file}
        save_file(shard, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    sharded = load(Checkpoint(str(tmp_path)), "bfloat16")
    for actual, expected in zip(*map(jax.tree.leaves, (sharded, whole)), strict=True):
        np.testing.assert_array_equal(*(np.asarray(x, jnp.bfloat16) for x in (actual, expected)))


@pytest.mark.parametrize("shard_remains", [False, True])
def test_one_file_wins_over_a_stale_index(tmp_path, shard_remains):
    tensors, shard = checkpoints.write(tmp_path, "gpt2"), "model-00001-of-00001.safetensors"
    index = {"weight_map": dict.fromkeys(tensors, shard)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    if shard_remains:
        save_file({name: -tensor for name, tensor in tensors.items()}, tmp_path / shard)
    model = load(Checkpoint(str(tmp_path)), "float32")
    np.testing.assert_array_equal(model.embedding, tensors["wte.weight"])


def test_stored_masks_and_other_tasks_heads_are_left_alone(tmp_path):
    tensors = checkpoints.write(tmp_path, "gpt2")
    others = {
        name: np.ones(1) for name in ("h.0.attn.bias", "h.0.attn.masked_bias", "score.weight")
    }
    save_file(tensors | others, tmp_path / "model.safetensors")
    assert len(load(Checkpoint(str(tmp_path))).layers) == checkpoints.LAYERS


def test_a_character_is_streamed_only_when_whole(tmp_path):
    checkpoints.write(tmp_path, "gpt2")
    stream = TextStream(Tokenizer(Checkpoint(str(tmp_path))), list("é".encode()))
    assert [stream.add(byte) for byte in "a €é".encode()] == ["a", " ", "", "", "€", "", "é"]


def test_texts_print_in_order_as_soon_as_they_can(capsys):
    display = Display(["a", "b", "c"])
    outputs = []
    for pieces in (["1", "2", "3"], ["\x1b4", None, "5"], [None, None, "6"], [None] * 3):
        display.add(pieces)
        outputs.append(re.sub(r"\n-+ (\d) of 3 -+\n", r"<\1>", capsys.readouterr().out))
    assert outputs == ["<1>a1", "4", "\n<2>b2\n<3>c356", "\n"]


def test_a_terminal_also_shows_the_texts_that_wait(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "12")
    Display(["a", "a long\nprompt"]).add(["1", "2"])
    assert "\n  2: prompt2\x1b" in capsys.readouterr().out


def test_a_run_streams_the_oracles_text_and_reports_its_speed(tmp_path, capsys, implementation):
    tensors = checkpoints.write(tmp_path, "llama")
    # Only letters can win, so that the text is printable.
    tensors["lm_head.weight"][np.r_[:97, 123:257]] = 0
    save_file(tensors, tmp_path / "model.safetensors")
    options = ["--tokens", "12", "--temperature", "0", "--dtype", "float32", "--page-size", "8"]
    generate.main(["--model", str(tmp_path), *options, "né", "a longer one"])
    output = capsys.readouterr().out
    for prompt in ("né", "a longer one"):
        assert (
            f"\n{prompt}{bytes(oracle_greedy(tensors, prompt.encode(), 12)).decode()}\n" in output
        )
    assert ("CUDA kernels" if implementation else "plain-JAX reference") in output
    assert re.search(r"Prompts +15 tokens in .*\nGenerated +24 tokens in .*\d tokens/s", output)


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8], ids=["clean", "byte-order mark"])
def test_perplexity_matches_the_oracle(tmp_path, capsys, mark):
    tensors, text = checkpoints.write(tmp_path, "gpt2"), b"More than one window of text. " * 3
    (tmp_path / "text").write_bytes(mark + text)
    options = ["--dtype", "float32", "--quantize", "int8"]
    perplexity.main([str(tmp_path / "text"), "--model", str(tmp_path), *options])
    scores = np.concatenate([oracle_logits(tensors, list(w)) for w in (text[:64], text[64:-1])])
    losses = np.log(np.exp(scores).sum(-1)) - scores[np.arange(89), list(text[1:])]
    report = re.search(r"Original +(\S+)\nint8 +(\S+), (\S+)%", capsys.readouterr().out)
    original, quantized, change = map(float, report.groups())
    assert original == pytest.approx(np.exp(losses.mean()), rel=1e-5)
    assert change == pytest.approx(100 * (quantized / original - 1), abs=0.01)
    assert quantized != original


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_perplexity_refuses_a_text_that_is_not_utf8(tmp_path, encoding):
    checkpoints.write(tmp_path, "gpt2")
    (tmp_path / "book.txt").write_text("Un café noir", encoding)
    with pytest.raises(SystemExit, match=r"^error: .*book\.txt is not UTF-8"):
        perplexity.main([str(tmp_path / "book.txt"), "--model", str(tmp_path)])


def test_a_token_that_the_model_lacks_is_refused_by_both_scripts(tmp_path):
    checkpoints.write(tmp_path, "gpt2")
    checkpoints.write_tokenizer(tmp_path, pad_token="<pad>")
    cause = "holds the token 257, but the model has only 257"
    assert_refused(f"prompt 1 {cause}", "--model", tmp_path, "a<pad>")
    (tmp_path / "text").write_text("a<pad>b")
    with pytest.raises(SystemExit, match=f"^error: the text {cause}"):
        perplexity.main([str(tmp_path / "text"), "--model", str(tmp_path)])


def test_a_prompt_is_read_and_shown_under_an_ascii_locale(tmp_path, monkeypatch):
    checkpoints.write(tmp_path, "gpt2")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    argument = "né".encode().decode("ascii", "surrogateescape")
    generate.main(["--model", str(tmp_path), "--tokens", "1", argument])
    assert re.search(rb"\nn\?.*Prompts +3 tokens", sys.stdout.buffer.getvalue(), re.DOTALL)


def assert_refused(cause, *arguments):
    with pytest.raises(SystemExit, match=rf"^error: .*{cause}.*\Z"):
        generate.main(["--tokens", "4", *map(str, arguments)])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a", "x" * 61], "prompt 2 is too long: its 61 tokens and 4 new .* 64 .* --tokens 3"),
        (["x" * 64], r"prompt 1 is too long: .* shorten it\Z"),
        ([""], "prompt 1 is empty"),
        (["caf\udce9"], "the prompt is not UTF-8: 'caf"),
        (["--chat", "a"], "has no chat template"),
        (["--tokens", "0"], "--tokens must be at least 1"),
        (["--page-size", "0"], "--page-size must be at least 1"),
        (["--temperature", "nan"], "--temperature must be at least 0"),
        (["--top-p", "1.5"], "--top-p must be from 0 to 1"),
        (["--budget", "0"], "--budget must be at least 1"),
        (["--min-p", "2"], "--min-p must be from 0 to 1"),
    ],
)
def test_a_bad_prompt_or_option_gets_one_line(tmp_path, arguments, cause):
    checkpoints.write(tmp_path, "gpt2")
    assert_refused(cause, "--model", tmp_path, *arguments)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "bert"}, "unsupported architecture: model_type is bert; .* gpt2, llama"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type is dynamic"),
        ({"hidden_act": "mish"}, "unsupported architecture: hidden_act is mish"),
        ({"quantization_config": {}}, "quant_method for llama is None"),
        ({"quantization_config": "awq"}, "quantization_config .* a JSON object"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5.0}, "swiglu_limit is 5.0"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "num_experts_per_tok .* is 8, of 4"),
        ({"model_type": "qwen3_moe", "layer_types": [FULL, SLIDING]}, "layer_types is"),
        ({"hidden_size": None}, "hidden_size.*None"),
        ({"is_causal": False}, "unsupported architecture: is_causal is False"),
        ({"is_causal": None}, "unsupported architecture: is_causal is None"),
        ({"is_encoder_decoder": True}, "is_encoder_decoder is True"),
        ({"attention_chunk_size": 8}, "attention_chunk_size is 8"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config is"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights is other"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention is True"),
        ({"model_type": "gpt2", "scale_attn_weights": False}, "scale_attn_weights is False"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "layer_idx is True"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"sliding_window": 5}, "unsupported architecture: sliding_window is 5"),
        (MISTRAL | {"layer_types": [FULL, "chunked_attention"]}, "layer_types is chunked_att"),
        (MISTRAL | {"layer_types": [FULL]}, "num_hidden_layers.*layer_types"),
        (QWEN2 | {"layer_types": [FULL, SLIDING]}, "sliding_window .* integer, got None"),
        # Some versions of transformers refuse this themselves.
        (
            QWEN2 | {"rope_parameters": {FULL: {"rope_theta": 5.0}}},
            "(each layer|transformers cannot)",
        ),
        (
            {"rope_scaling": {"type": "llama3", "factor": 8.0} | BACKWARD_RAMP},
            "low_freq_factor .* exceeds high_freq_factor",
        ),
        ({"attention_bias": True}, "tensor layers.0.self_attn.q_proj.bias, which the weights lack"),
        ({"biases": MLP}, "hold layers.0.mlp.down_proj.bias, which config.json does not call"),
        ({"model_type": ["llama"]}, "unsupported architecture: model_type is"),
        ({"num_attention_heads": 0}, "num_attention_heads .* a positive integer, got 0"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers .* a positive integer, got '2'"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window .* a positive integer"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps .* a positive number, got '1e-5'"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta .* a positive number, got 0"),
        ({"rope_scaling": "linear"}, "rope_scaling .* a JSON object"),
        ({"num_key_value_heads": 3}, "a multiple of num_key_value_heads, got 8 and 3"),
        ({"model_type": "gpt2", "num_attention_heads": 3}, "a multiple of n_head, got 64 and 3"),
        ({"eos_token_id": "2"}, "eos_token_id"),
        ({"num_hidden_layers": 3}, "tensor layers.2.input_layernorm.weight, which the weights"),
        ({"num_hidden_layers": 1}, "has 1 layers, but the weights have more"),
        ({"head_dim": 16}, r"q_proj.weight has the shape \(256, 64\), .* implies \(128, 64\)"),
    ],
)
def test_an_unsupported_or_inconsistent_config_gets_one_line(tmp_path, changes, cause):
    checkpoints.write(tmp_path, "llama", **changes)
    assert_refused(cause, "--model", tmp_path, "a")


@pytest.mark.parametrize(
    ("weight", "dtype", "cause"),
    [
        (np.float32(np.nan), "float32", "logits for prompt 1 are not finite; .* weights"),
        (np.float32(1e6), "float16", "logits for prompt 1 are not finite; .* --dtype bfloat16"),
        (np.int8(1), "float32", "norm.weight is stored as I8"),
    ],
)
def test_unusable_weights_give_no_text(tmp_path, weight, dtype, cause):
    tensors = checkpoints.write(tmp_path, "llama")
    tensors["model.norm.weight"] = np.full(checkpoints.WIDTH, weight)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_refused(cause, "--model", tmp_path, "--dtype", dtype, "a")


def test_an_index_without_files_is_named(tmp_path):
    checkpoints.write(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": []}')
    assert_refused("weight_map in .*index.json must", "--model", tmp_path, "a")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_named(tmp_path, file):
    checkpoints.write(tmp_path, "gpt2")
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:50])
    assert_refused(f"(cannot read .*{file}|{file} is not JSON)", "--model", tmp_path, "a")
    (tmp_path / file).unlink()
    assert_refused(f"has no {file}", "--model", tmp_path, "a")


@pytest.mark.parametrize(
    "file",
    ["config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"],
)
def test_a_file_that_is_not_utf8_is_named(tmp_path, file):
    checkpoints.write(tmp_path, "gpt2")
    (tmp_path / file).write_text('{"name": "café"}', "latin-1")
    assert_refused(f"{file} is not UTF-8", "--model", tmp_path, "a")


def test_a_checkpoint_that_is_nowhere_gets_one_line(tmp_path, monkeypatch):
    def not_found(name, **options):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection,\nand no copy")

    assert_refused("cannot find the checkpoint .*not a folder", "--model", tmp_path / "absent")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", not_found)
    assert_refused("cannot find the checkpoint a/b: .*no connection, and no copy", "--model", "a/b")
