"""The Lease holder's work. Each controller reconciles one key at a time, from the caches."""
