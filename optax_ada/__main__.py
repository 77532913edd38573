"""`python -m optax_ada`."""

from optax_ada._cli import main

if __name__ == "__main__":
    main()
