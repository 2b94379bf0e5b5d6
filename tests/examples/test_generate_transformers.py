"""examples/generate.py against Hugging Face transformers, in float32. Skipped without PyTorch.

`JAXKERN_DOWNLOAD_MODELS=1` adds two published checkpoints, which take 0.8 GB.
"""

import os

import numpy as np
import pytest

import generate
from serving.architectures import load
from serving.checkpoint import Checkpoint
from serving.command_line import MODEL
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
}


# A fixture, since the import takes seconds, which every worker would spend while collecting.
@pytest.fixture
def transformers():
    # The other workers use the other cores.
    pytest.importorskip("torch").set_num_threads(1)
    return pytest.importorskip("transformers")


def assert_matches_transformers(name, prompts, count, page_sizes):
    import torch
    import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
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


@pytest.mark.parametrize(
    ("architecture", "page_size"),
    [
        ("gpt2", None),
        ("llama", None),
        ("llama", 16),
        ("mistral", 7),
        ("ministral", None),
        ("qwen2", None),
    ],
)
def test_a_checkpoint_that_transformers_initializes(
    transformers, tmp_path, architecture, page_size
):
    import torch

    torch.manual_seed(0)
    common = {"vocab_size": 501, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.08}
    config = transformers.AutoConfig.for_model(architecture, **common, **SMALL[architecture])
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Biases start at 0 and scales at 1, where leaving them out would go unnoticed.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path, max_shard_size="2MB")

    random = np.random.default_rng(0)
    prompts = [random.integers(501, size=length).tolist() for length in (1, 181, 17)]
    assert_matches_transformers(str(tmp_path), prompts, 24, [page_size])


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
