"""Each way of declaring a gang, as a small adapter onto the one gang model."""
