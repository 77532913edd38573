"""The version, which results record even where the package is not installed."""

VERSION = "0.3.0"
