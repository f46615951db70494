"""The save and load protocols, and the data path under them."""
