"""Factor updates under constraints, each an implementation of the Constraint protocol."""
