"""One module for each of torch's subsystems that must learn our operators."""
