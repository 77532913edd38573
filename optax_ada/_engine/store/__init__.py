"""Resume folders, from which a stopped sweep continues. docs/contributing.md has their format."""

from optax_ada._engine.store.folder import opened
from optax_ada._engine.store.identity import Identity, digest

__all__ = ["Identity", "digest", "opened"]
