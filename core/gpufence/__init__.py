"""What every gpufence process shares: the resources, the admission decision, the inventory and API access."""
