"""ConceptNet triples: PMI, sentence likelihood, hits and opposites."""
