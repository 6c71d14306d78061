"""Knowledge editing: CounterFact and TempLAMA."""
