"""Shows the texts of a batch while they grow."""

import shutil
import sys
from collections.abc import Sequence

_ERASE_BELOW = "\x1b[J"


def _printable(text: str) -> str:
    """A model may emit control characters, which would garble a terminal."""
    return "".join(c for c in text if (c >= " " and not "\x7f" <= c <= "\x9f") or c in "\n\t")


class Display:
    """Prints one text after the other, each as far as it has come.

    On a terminal, the newest words of the texts that wait for their turn show below.
    """

    def __init__(self, beginnings: Sequence[str]) -> None:
        self._unprinted = [_printable(text) for text in beginnings]
        self._current = -1
        self._on_terminal = sys.stdout.isatty()
        self._move_on()

    def _move_on(self) -> None:
        self._current += 1
        if self._current < len(self._unprinted):
            title = f" {self._current + 1} of {len(self._unprinted)} "
            self._unprinted[self._current] = f"\n{title:-^72}\n{self._unprinted[self._current]}"

    def _preview(self) -> str:
        columns, rows = shutil.get_terminal_size()
        waiting = list(enumerate(self._unprinted, 1))[self._current + 1 :][: rows // 2]
        if not waiting:
            return ""
        lines = (f"\n{n:>3}: {' '.join(text.split())[5 - columns :]}" for n, text in waiting)
        # Scrolls first, since that would move the saved cursor. Then draws dimly, without wrapping.
        room = "\x1bD" * len(waiting) + f"\x1b[{len(waiting)}A"
        return f"{room}\x1b7\x1b[2m\x1b[?7l{''.join(lines)}\x1b[?7h\x1b[0m\x1b8"

    def add(self, pieces: Sequence[str | None]) -> None:
        """Takes more of each text, or `None` for one that has ended."""
        for index, piece in enumerate(pieces):
            self._unprinted[index] += _printable(piece or "")
        output = ""
        while self._current < len(pieces):
            output += self._unprinted[self._current]
            self._unprinted[self._current] = ""
            if pieces[self._current] is not None:
                break
            output += "\n"
            self._move_on()
        if self._on_terminal:
            output = _ERASE_BELOW + output + self._preview()
        print(output, end="", flush=True)

    def finish(self) -> None:
        self.add([None] * len(self._unprinted))
