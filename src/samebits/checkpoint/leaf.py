"""What saving and loading need of a leaf, whatever its library."""

from __future__ import annotations

from typing import Any

from samebits.checkpoint.elements import Form, Host


class Leaf:
    """A leaf of a tree, as a source of data or as the template for a loaded leaf."""

    form: Form
    is_immutable = False

    def flaw(self) -> str | None:
        """Why its values cannot be read, and the remedy; None if they can."""
        return None

    def to_host(self) -> Host:
        """Its bits in NumPy."""
        raise NotImplementedError

    def accepts(self, form: Form) -> bool:
        """Whether a tensor of this dtype and shape can be loaded in its place."""
        return form == self.form

    def like(self, host: Host) -> Any:
        """A leaf of this kind and device with the bits of `host`, whose memory it may share."""
        raise NotImplementedError
