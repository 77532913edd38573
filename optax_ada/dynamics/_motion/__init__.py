"""How a run moves: its period, spectrum and regime, in a sweep or in your own loop."""
