"""What every kind of model can be asked, and how text becomes tokens."""
