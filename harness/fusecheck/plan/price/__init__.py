"""The time of a step: a price for each launch, and the streams played out against each other."""
