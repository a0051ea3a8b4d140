"""Checks that dependencies point one way. Run it in `ci`: `python3 -m dependencies`.

`crates` checks the layering of the workspace's crates, and `modules` finds import cycles in one
crate, from the source as `rust_source` parses it.
"""
