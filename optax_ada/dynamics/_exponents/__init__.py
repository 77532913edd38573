"""How fast nearby runs part: Lyapunov exponents."""
