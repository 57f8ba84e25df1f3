"""Small structs for the parts of API objects that Muster reads, and their way into the model."""
