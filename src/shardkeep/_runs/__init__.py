"""The steps under a root: their names and order, which are kept, and what other jobs do with them."""
