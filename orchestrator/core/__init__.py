"""Pure state machines: timestamped events go in, and instructions come out. No I/O."""
