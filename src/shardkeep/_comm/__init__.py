"""Collectives over the job's Store, and the transport of bytes between ranks."""
