"""Between text and tokens."""

from collections.abc import Sequence

import transformers

from serving import InputError, blaming
from serving.checkpoint import Checkpoint


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.name
        # Without this file, transformers may make up a tokenizer that has no vocabulary.
        path = checkpoint.path("tokenizer.json")
        # By name, since transformers mends some published tokenizers that it knows by theirs.
        source = checkpoint.folder if checkpoint.is_local else checkpoint.name
        with blaming(f"transformers cannot read {path} with its tokenizer_config.json"):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False
            )

    def encode(self, text: str) -> list[int]:
        # Quietly: the callers deal with a text that is longer than the model's context.
        return self._tokenizer.encode(text, verbose=False)

    def encode_chat(self, message: str) -> list[int]:
        """A user's message in the checkpoint's chat template, up to where the answer starts."""
        if not self._tokenizer.chat_template:
            raise InputError(f"{self._name} has no chat template; leave out --chat")
        with blaming(f"the chat template of {self._name} failed"):
            return self._tokenizer.apply_chat_template(
                [{"role": "user", "content": message}],
                add_generation_prompt=True,
                return_dict=False,
            )

    def decode(self, tokens: Sequence[int]) -> str:
        # Cleaning up would take back spaces that are already printed.
        return self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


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
