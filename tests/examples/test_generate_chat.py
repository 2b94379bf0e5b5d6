"""The chat templates of examples/generate.py, on a tokenizer whose token `n` is the byte `n`."""

import pytest

import checkpoints
from checkpoints import END
from serving import InputError
from serving.checkpoint import Checkpoint
from serving.text import Tokenizer

MESSAGE = "{{ messages[0].content }}"
TURN = MESSAGE + "{{ eos_token }}{% if add_generation_prompt %}\n>{% endif %}"


def chat(folder, message="Hi", **settings):
    checkpoints.write(folder, "llama")
    checkpoints.write_tokenizer(folder, **settings)
    return Tokenizer(Checkpoint(str(folder))).encode_chat(message)


def named(**templates):
    return [{"name": name, "template": template} for name, template in templates.items()]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURN, [*b"Hi", 256, *b">"]),
        ("{% if tools is not none %}Tools: {% endif %}" + MESSAGE, [*b"Hi"]),
        ("{{ pad_token }}" + MESSAGE, [256, *b"Hi"]),
        ("{% for m in messages %}{{ m.role }}{% break %}{% endfor %}", [*b"user"]),
        (named(tool_use="Tools", default=MESSAGE), [*b"Hi"]),
    ],
    ids=["turn", "tools", "pad_token", "break", "named"],
)
def test_a_message_goes_through_the_template(tmp_path, template, expected):
    assert chat(tmp_path, chat_template=template, eos_token=END, pad_token=END) == expected


def test_tojson_neither_escapes_nor_sorts(tmp_path):
    tokens = chat(tmp_path, "<é>", chat_template="{{ messages[0] | tojson }}")
    assert bytes(tokens).decode() == '{"role": "user", "content": "<é>"}'


def test_a_template_in_its_own_file_wins(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(TURN)
    assert chat(tmp_path, chat_template="Stale", eos_token=END) == [*b"Hi", 256, *b">"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Start with a system message') }}", "Start with a system message"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        (named(tool_use="Tools"), "no default.*tool_use"),
    ],
)
def test_a_template_that_fails_says_why(tmp_path, template, cause):
    with pytest.raises(InputError, match=f"^the chat template of .* failed: .*{cause}"):
        chat(tmp_path, chat_template=template)
