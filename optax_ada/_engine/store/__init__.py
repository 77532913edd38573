"""Resume folders, from which a stopped sweep continues. docs/contributing.md has their format."""

from optax_ada._engine.store.files import replacing
from optax_ada._engine.store.folder import opened
from optax_ada._engine.store.identity import Identity, digest
from optax_ada._engine.store.manifest import AnotherSweepError, stored_request

__all__ = ["AnotherSweepError", "Identity", "digest", "opened", "replacing", "stored_request"]
