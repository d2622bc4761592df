"""The admission decision as pure functions, shared by the webhook and `gpufence check`."""
