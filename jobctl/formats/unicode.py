"""Makes text from a store safe to encode."""


def valid_unicode(value: object) -> str:
    """Return `value` as text with lone surrogates escaped, since UTF-8 cannot hold them."""
    text = str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
