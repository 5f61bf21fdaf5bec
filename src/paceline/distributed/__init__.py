"""Process groups, DDP and FSDP, and the watchdog."""
