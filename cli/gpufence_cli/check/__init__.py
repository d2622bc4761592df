"""`gpufence check`: the webhook's decisions, applied to files."""
