"""Many conversions at once: finding the models, placing their outputs, running them, and resuming."""
