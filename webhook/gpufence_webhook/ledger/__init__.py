"""The only code that writes a GPUProject's status. gpufence.quota has the ledger itself, and its rules."""
