"""From two models to a verdict, on no more items than it takes."""
