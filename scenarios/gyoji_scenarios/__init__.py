"""The scenarios that ship with gyoji."""
