"""What orders two accesses, and the race detector that checks it."""
