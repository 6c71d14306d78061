"""Outcomes in; metrics and their uncertainty out."""
