"""What can be wrong with a file that is being read."""


class FileFlaw(Exception):
    """What is wrong with a file. The message, such as "is truncated", is put after its path."""


def corrupted(detail: str) -> FileFlaw:
    """The flaw of a file that contradicts itself."""
    return FileFlaw(f"is corrupted: {detail}. Use another copy or an earlier checkpoint.")


def truncated(size: int, needed: int) -> FileFlaw:
    """The flaw of a file that ends early."""
    return FileFlaw(
        f"is truncated: it has {size:,} bytes but needs {needed:,}. Copy it again, or use an "
        "earlier checkpoint."
    )
