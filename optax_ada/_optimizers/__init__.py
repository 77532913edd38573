"""The update rules and what they share. Imports nothing else of this package."""
