"""The kopf operator: admission, the quota ledger and status."""
