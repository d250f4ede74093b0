"""Suppression operators and their survey under a frozen plan."""
