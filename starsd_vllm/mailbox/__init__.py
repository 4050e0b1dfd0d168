"""The step that never blocks: an engine's device and its courier share a mailbox. No vLLM here."""
