"""The files and settings that go with the weights, and the ledger of what became of each."""
