"""What a run says of itself: the banner, metrics, traces, FLOPs and memory."""
