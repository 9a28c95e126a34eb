"""The files that the ranks of a distributed run save: ZeRO, DCP and our own."""
