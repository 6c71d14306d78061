"""Editors, and the demonstrations that in-context editing is made of."""
