"""Files that must last."""
