"""How sharp the loss is, and whether an optimizer is stable there."""
