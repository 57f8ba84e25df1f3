"""How one gang is placed: a draft, a search, and the explanation of a refusal."""
