"""The ways to make a model take a new fact as true."""
