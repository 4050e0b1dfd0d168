"""Text from a peer, made safe for logs, metrics and terminals."""


def plain(text: str, max_len: int = 1024) -> str:
    return "".join(char if char.isprintable() else "?" for char in text[:max_len])
