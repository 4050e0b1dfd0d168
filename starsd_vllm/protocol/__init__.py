"""What engines and the service say to each other. docs/protocol.md is the reference."""
