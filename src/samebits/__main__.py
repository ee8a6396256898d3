"""`python -m samebits`."""

from samebits.cli import app

app(prog_name="samebits")
