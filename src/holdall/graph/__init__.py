"""The inference compiler: an IR, its passes, and the model that runs it as one native call. It needs no torch."""
