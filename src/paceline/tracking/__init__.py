"""Where a run reports to: console, metrics file, trackers and the HTML report."""
