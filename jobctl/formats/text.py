"""Text from a store, made fit to keep and to show."""


def valid_unicode(value: object) -> str:
    """`value` as text with no lone surrogate, which JSON and a pickle can hold and UTF-8 cannot."""
    text = str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
