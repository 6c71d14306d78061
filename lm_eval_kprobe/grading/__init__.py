"""Grades replies in words by rule. New runs and stored runs go through the same code."""
