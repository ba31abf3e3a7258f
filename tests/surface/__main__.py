"""Writes both files again. `make surface` runs it."""

from surface import reference, snapshot

for module in snapshot, reference:
    module.PATH.write_text(module.render(), "utf-8")
