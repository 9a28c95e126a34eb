"""How much memory a run needs: one traced pass, sharded by rule."""
