"""What saving and loading need of a leaf, whatever its library."""

from __future__ import annotations

from typing import Any

from samebits.checkpoint.elements import Form, Host


class Leaf:
    """A leaf of a tree, as a source of data or as the model for a loaded one."""

    form: Form
    is_immutable = False

    def flaw(self) -> str | None:
        """Why its values cannot be read, and the remedy; None if they can."""
        return None

    def to_host(self) -> Host:
        """Its bits in NumPy."""
        raise NotImplementedError

    def accepts(self, form: Form) -> bool:
        """Whether a tensor of this form can take its place."""
        return form == self.form

    def like(self, host: Host) -> Any:
        """Such a leaf, in the same place, with the bits of `host`. It may keep `host`."""
        raise NotImplementedError
