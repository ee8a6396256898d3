"""Each module's `races()` yields functions that set up one race, so only one is in memory."""
