"""How ranks agree with each other and trade bytes."""
