"""What holds on every runtime. Tests use the stock SDK, and ask a `Platform` for the rest."""
