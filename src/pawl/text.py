"""Making text from users and models fit to pass on."""


def whole_characters(text: str) -> str:
    """JSON can spell half of a character, which no tokenizer takes. It becomes `?`."""
    return text.encode(errors="replace").decode()


def abridged(text: str, length: int) -> str:
    """Its start and its end, and how much lay between."""
    if (excess := len(text) - length) <= 0:
        return text
    return f"{text[: length // 2]}\n[{excess:,} characters are left out here]\n{text[length // 2 + excess :]}"
