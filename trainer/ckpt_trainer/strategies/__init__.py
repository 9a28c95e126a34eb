"""How a batch becomes an update: on one device, with DDP or under ZeRO."""
