"""Between text and tokens."""

import datetime
from collections.abc import Sequence

import jinja2.sandbox
import tokenizers

from serving import InputError
from serving.checkpoint import Checkpoint


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        path = checkpoint.path("tokenizer.json")
        try:
            loaded = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # Before 1.0, tokenizers raises nothing narrower.
            raise InputError(f"cannot read {path}: {error}") from None
        # A file may ask for padding and truncation, which would change a prompt silently.
        if hasattr(loaded, "compile"):  # From 1.0 on.
            loaded.padding = loaded.truncation = None
            loaded = loaded.compile()
        else:
            loaded.no_padding()
            loaded.no_truncation()
        self._tokenizer = loaded

    def encode(self, text: str) -> list[int]:
        return self._encode(text, add_special_tokens=True)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeError:  # Python keeps a command line's undecodable bytes as surrogates.
            raise InputError(f"the prompt is not UTF-8: {text!a}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, message: str) -> list[int]:
        """A user's message in the checkpoint's chat template, up to where the answer starts."""
        checkpoint = self._checkpoint
        settings = checkpoint.settings("tokenizer_config.json")
        file = checkpoint.folder / "chat_template.jinja"
        template = file.read_text("utf-8") if file.is_file() else settings.get("chat_template")
        if not isinstance(template, str):
            raise InputError(f"{checkpoint.name} has no chat template; leave out --chat")
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token")
            if (token := settings.get(name))
        }
        # A template is code from the checkpoint's author.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        try:
            text = sandbox.from_string(template).render(
                messages=[{"role": "user", "content": message}],
                add_generation_prompt=True,
                strftime_now=datetime.datetime.now().strftime,
                **special,
            )
        except jinja2.TemplateError as error:
            raise InputError(f"the chat template of {checkpoint.name} failed: {error}") from None
        return self._encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)


class TextStream:
    """The text of one sequence, token by token."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        # Whether a token starts with a space can depend on the one before it.
        self._context, self._pending = list(prompt), []

    def add(self, token: int) -> str:
        """The new text, which is none while a character still lacks some of its bytes."""
        self._pending.append(token)
        text = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._context, self._pending = self._pending, []
        return text
